"""`te_norms.testing` accepts what is right, and says what is wrong with the rest."""

import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import te_norms as te
from te_norms import testing
from te_norms.quantization.formats import E4M3
from te_norms.testing import runner

E8M0 = torch.float8_e8m0fnu
ROWWISE = te.Float8RowwiseQuantizer(E4M3)
ON_CPU = {"device": "cpu", "examples": 15}


@pytest.fixture(autouse=True)
def _little_shrinking(monkeypatch):
    monkeypatch.setattr(runner, "MAX_SHRINKING_SECONDS", 0.2)


def codes(*values, dtype=E4M3):
    return torch.tensor(values, dtype=torch.uint8).view(dtype)


def test_code_distance():
    a, b = codes(0x00, 0x01, 0x7E, 0x7F, 0x7F), codes(0x80, 0x81, 0x7D, 0xFF, 0x7E)
    assert testing.code_distance(a, b).tolist() == [0, 2, 1, 0, 256]
    with pytest.raises(TypeError, match="one FP8 dtype"):
        testing.code_distance(a, b.float())


def test_a_share_of_codes_may_be_one_step_off():
    expected = codes(56, 56, 56, 56)
    testing.assert_codes_match(codes(57, 56, 56, 56, 255), expected, off_by_one=0.25, padded=True)
    with pytest.raises(AssertionError, match=r"2 of 4 codes differ.*\n.*got 1.125, expected 1 \(1 step"):
        testing.assert_codes_match(codes(57, 57, 56, 56), expected, off_by_one=0.25)
    with pytest.raises(AssertionError, match="2 steps"):
        testing.assert_codes_match(codes(58, 56, 56, 56), expected, off_by_one=1.0)
    with pytest.raises(AssertionError, match=r"shape \(5,\), expected \(4,\)"):
        testing.assert_codes_match(codes(56, 56, 56, 56, 56), expected)


def test_an_e8m0_step_is_excused_only_if_the_values_agree():
    expected = codes([56, 64]), codes([127], dtype=E8M0)
    halved = codes([48, 56]), codes([128], dtype=E8M0)
    testing.assert_quantized_match(halved, expected, (1, 32), off_by_one=1.0)
    with pytest.raises(AssertionError, match="scale_inv"):
        testing.assert_quantized_match(halved, expected, (1, 32))
    with pytest.raises(AssertionError, match="data"):
        testing.assert_quantized_match((expected[0], halved[1]), expected, (1, 32), off_by_one=1.0)


@pytest.mark.parametrize(("shift", "where"), [(1, "0 bytes before it, and 4"), (-1, "4 bytes before it, and 0")])
def test_guard_bands_name_the_buffer(default_device, shift, where):
    plain_zeros = torch.zeros
    with pytest.raises(AssertionError, match=rf"\(3,\) from .*test_toolkit.py.*{where}"), testing.GuardedMemory():
        assert torch.empty(3, device=default_device).isnan().all()
        amax = torch.zeros(3, device=default_device)
        amax.as_strided((3,), (1,), amax.storage_offset() + shift).zero_()
    assert torch.zeros is plain_zeros


def test_a_changed_input_is_named():
    with pytest.raises(AssertionError, match="the weight was changed"), testing.GuardedMemory() as memory:
        weight = memory.place(torch.ones(2, 3), "cpu", testing.Layout(gap=2, step=2, offset=1), "the weight")
        assert weight.stride() == (8, 2) and weight.data_ptr() % 16 == 4
        weight[0, 0] = 2


def rowwise(x, limit=448.0):
    amax = x.float().abs().amax(1, keepdim=True)
    scale = torch.where(amax > 0, torch.full_like(amax, limit) / amax, 1.0).clamp_max(torch.finfo(amax.dtype).max)
    return (x.float() * scale).clamp(-448, 448).to(E4M3), 1 / scale


def test_check_quantize():
    assert testing.check_quantize(rowwise, ROWWISE, **ON_CPU) == 15
    with pytest.raises(AssertionError, match="scale_inv") as failure:
        testing.check_quantize(lambda x: rowwise(x, 440.0), ROWWISE, **ON_CPU)
    assert "Sample(shape=" in "".join(failure.value.__notes__)
    with pytest.raises(AssertionError, match="x was changed"):
        testing.check_quantize(lambda x: rowwise(x.abs_()), ROWWISE, **ON_CPU)


def test_check_norm():
    def rms_norm(x, weight, statistic=lambda rstd: rstd):
        h = x.float()
        return (h * statistic((h.square().mean(-1, keepdim=True) + 1e-5).rsqrt()) * weight).to(x.dtype)

    assert testing.check_norm(rms_norm, shapes=testing.shapes(), layouts=testing.layouts(), **ON_CPU) == 15
    assert testing.check_norm(te.layer_norm, centered=True, **ON_CPU) == 15
    with pytest.raises(AssertionError, match="the gradient of x"):
        testing.check_norm(lambda x, weight: rms_norm(x, weight, torch.detach), **ON_CPU)
    with pytest.raises(AssertionError, match="y: "):
        testing.check_norm(lambda x, weight: rms_norm(x, weight, torch.Tensor.bfloat16), **ON_CPU)


IN_BF16 = ON_CPU | {"dtypes": st.just(torch.bfloat16)}


def from_transformers(family):
    modeling = pytest.importorskip(f"transformers.models.{family.lower()}.modeling_{family.lower()}")
    norm = getattr(modeling, f"{family}RMSNorm")
    return lambda x, weight: torch.func.functional_call(norm(len(weight), 1e-5), {"weight": weight}, x)


def test_check_norm_accepts_llamas_and_gemmas_norms_in_their_modes():
    llama, gemma = from_transformers("Llama"), from_transformers("Gemma")
    assert testing.check_norm(llama, casting_mode="llama", **ON_CPU) == 15
    assert testing.check_norm(gemma, casting_mode="gemma", weight_offset=1.0, **ON_CPU) == 15
    with pytest.raises(AssertionError, match="too far from float64"):
        testing.check_norm(llama, **IN_BF16)


def test_check_norm_accepts_torchs_layer_norm_with_its_roundings():
    """On the CPU it saves its statistics, and sums its parameters' gradients, in the parameters' dtype."""

    def layer_norm(x, weight, bias):
        return F.layer_norm(x, weight.shape, weight, bias)

    check = functools.partial(testing.check_norm, layer_norm, centered=True, casting_mode="none")
    assert check(shapes=st.just((1, 2)), **IN_BF16) == check(fp32_sums=False, **ON_CPU) == 15


@pytest.mark.parametrize("mode", ["llama", "none"])
def test_a_casting_mode_allows_its_own_roundings_and_no_fault(mode):
    def norm(x, weight, bias):
        return te.layer_norm(x, weight, bias, casting_mode=mode)

    def with_gradient_off(index):
        def faulty(*leaves):
            leaves = [leaf.view_as(leaf) for leaf in leaves]
            leaves[index].register_hook(lambda gradient: gradient * 1.06)
            return norm(*leaves)

        return faulty

    check = functools.partial(testing.check_norm, centered=True, casting_mode=mode, **IN_BF16)
    assert check(norm) == 15
    for index, name in enumerate(("x", "weight", "bias")):
        with pytest.raises(AssertionError, match=f"the gradient of {name}"):
            check(with_gradient_off(index))
    with pytest.raises(AssertionError, match="y: "):
        check(lambda *leaves: norm(*leaves) * 1.06, backward=False)
    with pytest.raises(AssertionError, match="too far from float64"):
        check(norm, casting_mode={"llama": "fp32", "none": "llama"}[mode])


def test_check_norm_refuses_an_unknown_casting_mode():
    with pytest.raises(ValueError, match="casting_mode must be one of"):
        testing.check_norm(te.rms_norm, casting_mode="Llama")


@given(testing.tensors(finite=False), testing.quantizers())
def test_any_quantizer_takes_any_tensor(x, quantizer):
    decoded = quantizer(x).dequantize(torch.float32)
    assert torch.equal(decoded.isnan(), ~x.isfinite())


@given(testing.recipes(), st.integers(1, 40))
def test_any_recipe_runs(recipe, rows):
    layer, x = te.Linear(24, 8, device="cpu"), torch.randn(rows, 24)
    with te.autocast(recipe=recipe):
        y = layer(x)
    exact = F.linear(x, layer.weight, layer.bias)
    assert 0 < (y - exact).norm() < 0.2 * exact.norm()
