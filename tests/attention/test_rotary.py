"""`RotaryPositionEmbedding` and `apply_rotary_pos_emb`."""

import pytest
import torch
from torch.testing import assert_close

import te_norms as te
from tests.attention import reference


def test_the_angles():
    frequencies = torch.tensor([1.0, 0.1])
    halves = te.RotaryPositionEmbedding(8, 0.5, rotary_base=100.0, device="cpu")
    assert_close(halves(3, offset=2)[:, 0, 0], torch.tensor([[2.0], [3.0], [4.0]]) * frequencies.repeat(2))
    assert_close(halves.state_dict(), {"inv_freq": frequencies})
    stretched = te.RotaryPositionEmbedding(4, 1.0, 2.0, 4, 100.0, True, device="cpu")
    assert_close(stretched(8)[6, 0, 0], 3 * frequencies.repeat_interleave(2))
    assert_close(stretched(12)[6, 0, 0], 2 * frequencies.repeat_interleave(2))


def test_a_model_in_bf16_keeps_its_frequencies():
    rope = te.RotaryPositionEmbedding(64)
    expected = rope(5000)
    with torch.autocast(expected.device.type):
        assert torch.equal(rope.bfloat16()(5000), expected)
    rope.to("meta").reset_parameters()
    assert torch.equal(rope(5000), expected)


@pytest.mark.parametrize("offset", [False, True])
@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
def test_each_token_turns_by_its_position(layout, offset, device):
    angles, starts = torch.randn(12, 1, 1, 6), torch.tensor([4, 0, 7]) * offset
    positions, keywords = torch.arange(5) + starts[:, None], {"start_positions": starts.to(device) if offset else None}
    if layout == "thd":
        positions = torch.cat((positions[0, :2], positions[2]))
        keywords["cu_seqlens"] = torch.tensor([0, 2, 2, 7], dtype=torch.int32, device=device)
    positions = positions.T if layout == "sbhd" else positions
    t = torch.randn(*positions.shape, 3, 2, 10, device=device)[..., 1, :, :].requires_grad_()
    out = te.apply_rotary_pos_emb(t, angles.to(device), layout, interleaved=offset, **keywords)
    expected = reference.rotated(t.cpu(), angles[:, 0][positions], offset)
    assert_close(out.cpu(), expected)
    assert_close(*[torch.autograd.grad(y.sum(), t) for y in (out, expected)])


def test_learnt_angles_get_their_gradient(default_device):
    t, angles = (torch.randn(shape, requires_grad=True) for shape in ((5, 2, 3, 8), (5, 1, 1, 8)))
    with pytest.warns(te.SlowPathWarning, match="require a gradient"):
        out = te.apply_rotary_pos_emb(t.to(default_device), angles.to(default_device), fused=True)
    assert_close(*[torch.autograd.grad(y.sin().sum(), (t, angles)) for y in (out, reference.rotated(t, angles, False))])


def test_an_infinity_stays_in_its_lanes(device):
    t = torch.ones(1, 1, 1, 8, device=device).index_fill(-1, torch.tensor([0, 6], device=device), torch.inf)
    out = te.apply_rotary_pos_emb(t, torch.ones(1, 1, 1, 4, device=device))
    assert out.isfinite().flatten().tolist() == [False, True, False, True, True, True, False, True]


@pytest.mark.gpu
def test_offsets_beyond_32_bits(default_device):
    t = torch.ones(2**14 + 1, 2**8, 4, 128, dtype=torch.bfloat16, device=default_device, requires_grad=True)
    angles = torch.randn(len(t), 1, 1, 128, device=default_device)
    out = te.apply_rotary_pos_emb(t, angles)
    last = t[-1:].detach().requires_grad_()
    expected = te.apply_rotary_pos_emb(last, angles[-1:])
    assert torch.equal(out[-1:], expected)
    assert torch.equal(torch.autograd.grad(out, t, t.detach())[0][-1:], torch.autograd.grad(expected, last, last)[0])


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"cp_size": 2}, NotImplementedError, "cp_size"),
        ({"tensor_format": "bhsd"}, ValueError, "bhsd"),
        ({"t": torch.ones(4, 2, 8)}, ValueError, "sbhd"),
        ({"t": torch.ones(4, 2, 8), "tensor_format": "thd"}, TypeError, "cu_seqlens"),
        (
            {"t": torch.ones(3, 2, 8), "tensor_format": "thd", "cu_seqlens": torch.tensor([0, 4])},
            RuntimeError,
            "within",
        ),
        ({"freqs": torch.ones(4, 1, 1, 5)}, ValueError, "even width"),
        ({"freqs": torch.ones(4, 1, 1, 8, device="meta")}, ValueError, "meta"),
        ({"start_positions": torch.tensor([0, 1])}, RuntimeError, "outside the rotary angles"),
        ({"start_positions": torch.tensor([0, -1])}, RuntimeError, "outside the rotary angles"),
        ({"start_positions": torch.tensor([0])}, ValueError, r"shape \(2,\)"),
    ],
)
def test_bad_calls(changes, error, words):
    with pytest.raises(error, match=words):
        te.apply_rotary_pos_emb(**{"t": torch.ones(4, 2, 1, 8), "freqs": torch.ones(4, 1, 1, 8)} | changes)
