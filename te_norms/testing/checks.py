"""Checks for a quantize or norm function of your own. Each raises on the smallest failing example that it finds."""

from collections.abc import Callable

import torch
from hypothesis import strategies as st
from torch import Tensor

from te_norms.norms.stage import CASTING_MODES
from te_norms.quantization.quantizers import Quantizer, order_for
from te_norms.runtime.checks import check_choice
from te_norms.runtime.device import default_device
from te_norms.runtime.shapes import as_matrix
from te_norms.testing import oracle, strategies
from te_norms.testing.casting_modes import RoundedNormReference
from te_norms.testing.compare import assert_quantized_match
from te_norms.testing.float64 import INPUT_LIMIT, PARAMETER_LIMIT
from te_norms.testing.memory import PACKED, Layout
from te_norms.testing.runner import Trial, run_trials
from te_norms.testing.strategies import Strategy

_MATRICES = st.tuples(strategies.sizes(160), strategies.sizes())
_DTYPES = strategies.dtypes()
_PACKED_ONLY = st.just(PACKED)


def check_quantize(
    function: Callable[[Tensor], tuple[Tensor, Tensor]],
    like: Quantizer,
    *,
    device: torch.device | str | None = None,
    shapes: Strategy[tuple[int, ...]] = _MATRICES,
    dtypes: Strategy[torch.dtype] = _DTYPES,
    layouts: Strategy[Layout] = _PACKED_ONLY,
    finite: bool = True,
    off_by_one: float = 0.0,
    padded: bool = False,
    examples: int = 100,
    seed: int = 0,
) -> int:
    """`function(x)` returns the rowwise `(data, scale_inv)` that the rule of the quantizer `like` gives.

    It must also write outside no tensor that it allocates, and leave `x` alone. Returns the number of examples.
    `finite=False` adds NaN and inf. `off_by_one` and `padded` are those of `assert_quantized_match`.
    """
    where = torch.device(device or default_device())
    order = order_for(like, torch.empty(0, device=where))
    if order.spec is None:
        raise TypeError("`like` must be a te_norms quantizer, got None")
    spec, given = order.spec, None if order.slot.scale is None else order.slot.scale.item()

    def check(trial: Trial) -> None:
        shape, dtype = trial.draw("shape", shapes), trial.draw("dtype", dtypes)
        x = trial.tensor("x", shape, dtype, finite=finite, layouts=layouts)
        data, scale_inv = function(x)
        trial.memory.verify()
        expected = oracle.quantize(as_matrix(x), spec, given)
        actual = as_matrix(data), scale_inv.reshape(1) if scale_inv.numel() == expected[1].dim() == 1 else scale_inv
        assert_quantized_match(actual, expected, spec.block, off_by_one=off_by_one, padded=padded)

    return run_trials(check, where, examples, seed)


def check_norm(
    function: Callable[..., Tensor],
    *,
    centered: bool = False,
    eps: float = 1e-5,
    casting_mode: str = "fp32",
    weight_offset: float = 0.0,
    fp32_sums: bool = True,
    backward: bool = True,
    device: torch.device | str | None = None,
    shapes: Strategy[tuple[int, ...]] = _MATRICES,
    dtypes: Strategy[torch.dtype] = _DTYPES,
    layouts: Strategy[Layout] = _PACKED_ONLY,
    examples: int = 100,
    seed: int = 0,
) -> int:
    """`function(x, weight)` is an RMSNorm; or, if `centered`, `function(x, weight, bias)` is a LayerNorm.

    Its result and, with `backward`, its gradients must be what fp32 arithmetic and one final rounding can give, with
    any earlier roundings that `casting_mode` allows. `fp32_sums=False` also lets the parameters' gradients be summed in
    their own dtype. It must write outside no tensor that it allocates, and leave its inputs alone. Returns the number
    of examples.

    `weight_offset` is added to the weight. Each `casting_mode` may also round these to the input's dtype:
        fp32, gemma: nothing. transformers' Gemma RMSNorm passes, with `weight_offset=1.0`.
        llama: the normalised value and its products. transformers' Llama RMSNorm passes.
        none: the mean and rstd, once computed in fp32, and every elementwise step. `F.layer_norm` on the CPU passes for
            one row, and for more with `fp32_sums=False`, which with many rows makes the check of those gradients weak.
    """
    check_choice("casting_mode", casting_mode, tuple(CASTING_MODES))

    def check(trial: Trial) -> None:
        shape, dtype = trial.draw("shape", shapes), trial.draw("dtype", dtypes)
        names = ("x", "weight", "bias")[: 2 + centered]
        x = trial.tensor("x", shape, dtype, INPUT_LIMIT, layouts=layouts)
        vectors = [trial.tensor(name, shape[-1:], dtype, PARAMETER_LIMIT, layouts=layouts) for name in names[1:]]
        gain, bias = vectors[0].float() + weight_offset, vectors[1] if centered else None
        exact = RoundedNormReference(as_matrix(x), gain, bias, eps, centered, casting_mode, fp32_sums)
        leaves = [leaf.requires_grad_(backward) for leaf in (x, *vectors)]
        y = function(*leaves)
        trial.memory.verify()
        if y.shape != x.shape:
            raise AssertionError(f"y has shape {tuple(y.shape)}, expected {tuple(x.shape)}")
        exact.y.check(y, dtype, "y")
        if backward:
            dy = trial.tensor("dy", shape, dtype, PARAMETER_LIMIT, layouts=layouts)
            grads = torch.autograd.grad(y, leaves, dy)
            trial.memory.verify()
            for name, grad, bounded in zip(names, grads, exact.gradients(dy), strict=False):
                bounded.check(grad, dtype, f"the gradient of {name}")

    return run_trials(check, torch.device(device or default_device()), examples, seed)
