"""Quantizers against the oracle, and the laws that any quantizer obeys."""

import itertools

import torch
from hypothesis import strategies as st
from torch import Tensor

from te_norms.quantization.formats import E4M3, E5M2, ENCODINGS
from te_norms.quantization.spec import MX_BLOCK, TENSOR, Spec
from te_norms.runtime.checks import FLOAT_DTYPES
from te_norms.runtime.device import capabilities
from te_norms.runtime.shapes import as_matrix
from te_norms.testing import oracle
from te_norms.testing.compare import assert_identical, assert_rounded_from, rounding_error
from te_norms.testing.memory import GuardedMemory
from te_norms.testing.properties.casting import RAGGED, TILE_GEOMETRIES, Cast, encoder
from te_norms.testing.runner import Case, Geometry, Trial, cases_of
from te_norms.testing.strategies import SCALINGS, USAGES, make_quantizer
from te_norms.testing.values import Sample

Scaling = tuple[tuple[int, int], str]
FORMATS = (E4M3, E5M2, *ENCODINGS)  # the OCP formats twice as often as the FNUZ ones


def quantizer_equals_oracle(
    trial: Trial,
    scaling: Scaling,
    fp8: torch.dtype,
    usage: tuple[bool, bool],
    epsilon: float,
    dtype: torch.dtype,
    geometry: Geometry,
    software: bool,
) -> None:
    x = trial.tensor("x", trial.shape(geometry), dtype, finite=False).requires_grad_()
    cast = Cast(trial, scaling, fp8, usage, epsilon)
    with encoder(trial.device, software):
        result = cast.quantizer(x)
    cast.check(result, x)

    data, scale_inv = (result.data, result.scale_inv) if usage[0] else (result.data_t, result.scale_inv_t)
    assert data is not None and scale_inv is not None
    expected = oracle.dequantize(as_matrix(data), scale_inv, cast.spec.block).float().to(dtype)
    decoded = result.dequantize()
    assert_identical(decoded, (expected if usage[0] else expected.T).reshape(x.shape), name="dequantize()")
    dy = trial.tensor("dy", x.shape, dtype)
    assert_identical(torch.autograd.grad(decoded, x, dy)[0], dy, name="the gradient through the cast")


def quantizer_obeys_laws(trial: Trial, scaling: Scaling, fp8: torch.dtype) -> None:
    """The error bound, monotonicity, idempotence, and invariance under a power of two."""
    spec = Spec(fp8, *scaling)
    kinds = st.sampled_from(("normal", "outliers", "uneven_blocks", "ties", "boundaries"))
    sample = Sample(
        trial.shape(RAGGED._replace(most_rows=30)),
        torch.float32,
        trial.draw("kind", kinds),
        trial.draw("seed", st.integers(0, 999)),
    )
    x = as_matrix(sample.values()).sort().values

    def quantize(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        result = make_quantizer(spec, (True, False))(values.to(trial.device))
        assert result.data is not None and result.scale_inv is not None
        steps = oracle.per_element(oracle.decode(result.scale_inv), spec.block, *x.shape)
        return result.data, steps, oracle.decode(result.data) * steps

    codes, steps, decoded = quantize(x)
    encoding, magnitude = ENCODINGS[fp8], x.double().abs()
    spacing = torch.maximum(magnitude, steps * 2.0 ** (1 - encoding.bias)) * 2.0**-encoding.mantissa_bits
    bound = spacing / 2 + 4 * rounding_error(magnitude, torch.float32)
    if spec.rule == "floor":  # it clips the top of the highest binade
        bound = torch.where(magnitude > encoding.max * steps, magnitude / 8, bound)
    assert_rounded_from(decoded, x.double(), bound, torch.float64, "the decoded values")

    falls = (decoded[:, 1:] < decoded[:, :-1]) & (steps[:, 1:] == steps[:, :-1])
    assert not falls.any(), f"a larger value got a smaller code, at {falls.nonzero()[0].tolist()}"

    drift = 8 * rounding_error(magnitude, torch.float32) if spec.rule == "exact" else 0.0
    assert_rounded_from(quantize(decoded.float())[2], decoded, drift, torch.float64, "a second round trip")

    factor = 2.0 ** trial.draw("exponent", st.integers(-40, 40))
    assert_identical(quantize(x * factor)[0], codes, name=f"the codes of x * {factor}")


def _every_bf16_case(spec: Spec, software: bool) -> Case:
    """Each finite bf16 value: under three given scales, or in MX blocks."""

    def run(device: torch.device, _examples: int, _seed: int) -> int:
        values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
        values = values[values.isfinite()]
        inputs: list[tuple[Tensor, float | None]]
        if spec.block == TENSOR:
            inputs = [(values.view(-1, 256), scale) for scale in (1.0, 0.3, 2.0**100)]
        else:
            interpreted = device.type == "cpu" and capabilities(device).kernels  # too slow for two million elements
            inputs = [(blocks, None) for blocks in _mx_blocks(values, not interpreted)]
        for x, scale in inputs:
            with GuardedMemory() as memory, encoder(device, software):
                state = () if scale is None else (torch.full((1,), scale, device=device), torch.zeros(1, device=device))
                result = make_quantizer(spec, (True, False), *state)(memory.place(x, device))
            data, scale_inv = oracle.quantize(x, spec, scale)
            assert_identical(result.scale_inv, scale_inv, name="scale_inv")
            assert_identical(result.data, data, name="data")
            assert result.data is not None
            assert torch.equal(result.data.view(torch.uint8).cpu(), data.view(torch.uint8)), "a zero has the wrong sign"
        return len(inputs)

    label = "-".join((str(spec.dtype).removeprefix("torch.float8_"), spec.rule, *["software"] * software))
    return Case(f"every_bf16_value-{label}", run, True)


def _mx_blocks(values: Tensor, as_maxima: bool) -> list[Tensor]:
    """Blocks of neighbours, and of values up to 15 binades apart. With `as_maxima`, also a block under each value."""
    blocks = [values, values.view(-1, 32, 60).transpose(1, 2)]
    if as_maxima:
        blocks.append(values[:, None] * torch.linspace(1, -1, 32, dtype=torch.bfloat16))
    return [block.reshape(-1, 256) for block in blocks]


CASES = [
    *cases_of(
        quantizer_equals_oracle,
        11,
        33,
        scaling=SCALINGS,
        fp8=FORMATS,
        usage=(USAGES[0], *USAGES),
        epsilon=(0.0, 0.0, 1e-3),
        dtype=FLOAT_DTYPES,
        geometry=TILE_GEOMETRIES,
        software=(False, False, True),
    ),
    *cases_of(quantizer_obeys_laws, 5, 10, scaling=SCALINGS[1:], fp8=FORMATS),
    *(
        _every_bf16_case(Spec(fp8, *scaling), False)
        for fp8, scaling in itertools.product(ENCODINGS, ((TENSOR, "given"), (MX_BLOCK, "ceil"), (MX_BLOCK, "floor")))
    ),
    *(_every_bf16_case(Spec(fp8, TENSOR, "given"), True) for fp8 in (E4M3, E5M2)),
]
