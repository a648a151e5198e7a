"""`DotProductAttention` against float64, on each of its routes."""

import contextlib
import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import te_norms as te
from te_norms.modules.attention import buckets, routes
from tests.attention import reference
from tests.attention.reference import relative_error

HEADS, GROUPS = 6, 2
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
PADDED, PACKED = "padding_causal", {"layout": "thd", "mask_type": "padding_causal"}
CASES = {
    "plain": {},
    "causal": {"mask_type": "causal", "layout": "sbhd"},
    "more keys, top left": {"mask_type": "causal", "keys": 50},
    "more keys, bottom right": {"mask_type": "causal_bottom_right", "keys": 50, "layout": "sbhd"},
    "fewer keys, bottom right": {"mask_type": "causal_bottom_right", "keys": 20},
    "causal window": {"mask_type": "causal", "window": (5, 0), "layout": "sbhd"},
    "window": {"window": (3, 4)},
    "window, top left": {"window": (3, 4), "keys": 50, "bottom_right": False},
    "wide window, few keys": {"window": (2, 9), "keys": 8},
    "open window, few keys": {"window": (2, -1), "keys": 8},
    "padding": {"mask_type": "padding", "padding": "right"},
    "padding on the left": {"mask_type": PADDED, "padding": "left", "layout": "sbhd"},
    "padding with holes": {"mask_type": PADDED, "padding": "holes", "window": (7, 0)},
    "padding by lengths": {"mask_type": PADDED, "padding": "lengths"},
    "padded cross": {"mask_type": "padding", "padding": "right", "keys": 50},
    "padded cross, top left": {"mask_type": PADDED, "padding": "right", "keys": 50},
    "padded cross, bottom right": {"mask_type": "padding_causal_bottom_right", "padding": "lengths", "keys": 50},
    "packed": PACKED,
    "packed, longest given": PACKED | {"longest": True, "window": (4, 0)},
    "packed with gaps": PACKED | {"gaps": True, "longest": True},
    "packed cross": {"layout": "thd", "mask_type": "padding", "keys": 50, "longest": True},
    "packed cross, bottom right": PACKED | {"mask_type": "padding_causal_bottom_right", "keys": 50, "gaps": True},
    "packed cross, top left": PACKED | {"keys": 50},
    "arbitrary": {"mask_type": "arbitrary"},
    "bias before the scale": {"bias": "pre", "mask_type": "causal", "scale": 0.4},
    "bias after the scale": {"bias": "post", "layout": "sbhd", "keys": 50},
    "bias and softcap": {"bias": "post", "softcap": 1.5},
    "alibi": {"mask_type": "causal", "bias": "alibi"},
    "alibi slopes": {"bias": "slopes", "keys": 50},
    "alibi, packed": PACKED | {"bias": "alibi"},
    "softcap": {"mask_type": "causal", "softcap": 1.5, "window": (9, 0)},
    "off by one": {"softmax_type": "off-by-one", "mask_type": PADDED, "padding": "right"},
    "sinks": {"softmax_type": "learnable", "mask_type": "causal", "layout": "sbhd"},
    "narrow values": {"mask_type": "causal", "value_width": 16},
    "odd width": {"mask_type": PADDED, "padding": "right", "width": 9},
}
# Slopes for six heads, from the ALiBi paper's rule.
SLOPES = torch.tensor([2.0**-2, 2.0**-4, 2.0**-6, 2.0**-8, 2.0**-1, 2.0**-3], dtype=torch.float64)


def totals_of(counts, device):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)


def side(name, case, length, counts, device):
    """The tokens of each sequence, in a batch of three that is flattened; a padding mask; and the call's keywords."""
    layout, padding = case.get("layout", "bshd"), case.get("padding")
    if layout == "thd":
        spans = [count + 3 * case.get("gaps", False) for count in counts]
        rows = [start + torch.arange(n) for start, n in zip(totals_of(spans, "cpu"), counts, strict=False)]
        keywords = {f"cu_seqlens_{name}": totals_of(counts, device)}
        keywords[f"cu_seqlens_{name}_padded"] = totals_of(spans, device) if case.get("gaps") else None
        return rows, None, keywords | {f"max_seqlen_{name}": max(counts) if case.get("longest") else None}
    places = {
        None: lambda n: torch.arange(length),
        "left": lambda n: torch.arange(length - n, length),
        "holes": lambda n: torch.randperm(length)[:n].sort().values,
    }.get(padding, torch.arange)
    rows = [index * length + places(count) for index, count in enumerate(counts)]
    if padding == "lengths":
        return rows, None, {f"cu_seqlens_{name}": totals_of(counts, device)}
    mask = torch.ones(3 * length, dtype=torch.bool).index_fill(0, torch.cat(rows), False).view(3, 1, 1, length)
    return rows, padding and mask.to(device), {}


def check_case(case, device, dtype, queries=37, wrap=lambda module: module):
    layout, keys, width = case.get("layout", "bshd"), case.get("keys", queries), case.get("width", 32)
    mask_type, value_width, is_cross = case.get("mask_type", "no_mask"), case.get("value_width", width), "keys" in case
    query_rows, mask, call = side("q", case, queries, [queries - 9, 0, 13], device)
    key_rows = query_rows
    if is_cross:
        key_rows, key_mask, more = side("kv", case, keys, [keys - 4, 5, 7], device)
        mask, call = mask if mask is None else (mask, key_mask), call | more
    module = te.DotProductAttention(
        HEADS, (width, value_width), GROUPS, qkv_format=layout, attn_mask_type=mask_type, device=device,
        window_size=case.get("window"), bottom_right_diagonal=case.get("bottom_right"),
        softmax_scale=case.get("scale"), softmax_type=case.get("softmax_type", "vanilla"),
        softcap=case.get("softcap", 0.0), attention_type="cross" if is_cross else "self",
    )  # fmt: skip
    shapes = {"q": (3 * queries, HEADS, width), "k": (3 * keys, GROUPS, width), "v": (3 * keys, GROUPS, value_width)}
    if case.get("bias") in ("pre", "post"):
        shapes[case["bias"]] = (1, HEADS, queries, keys)
    ours = {name: torch.randn(shape).to(device, dtype).requires_grad_() for name, shape in shapes.items()}
    if module.softmax_offset is not None:
        ours["sinks"] = torch.nn.init.normal_(module.softmax_offset)
    exact = {name: tensor.detach().cpu().double().requires_grad_() for name, tensor in ours.items()}

    for name, rows in (("q", query_rows), ("k", key_rows), ("v", key_rows)):  # padding may hold anything
        is_padding = torch.ones(len(ours[name]), dtype=torch.bool).index_fill(0, torch.cat(rows), False)
        ours[name].data[is_padding.to(device)] = torch.nan
    hidden = torch.rand(3, HEADS, queries, keys) < 0.5
    hidden[0, :, 3] = True
    slopes = torch.rand(3, HEADS)
    if mask_type == "arbitrary":
        mask = hidden.to(device)
    if (bias := case.get("bias")) in ("pre", "post"):
        call |= {"core_attention_bias_type": f"{bias}_scale_bias", "core_attention_bias": ours[bias]}
    elif bias:
        call |= {"core_attention_bias_type": "alibi", "alibi_slopes": slopes.to(device) if bias == "slopes" else None}

    def changes(index):
        found = {name: exact[name][0] for name in ("pre", "post") if name in exact}
        found["sinks"] = torch.zeros(HEADS) if case.get("softmax_type") == "off-by-one" else exact.get("sinks")
        found["slopes"] = {"alibi": SLOPES, "slopes": slopes[index]}.get(bias)
        return found | {"hidden": hidden[index] if mask_type == "arbitrary" else None}

    def in_layout(x):
        return x if layout == "thd" else x.unflatten(0, (3, -1)).transpose(0, layout.index("b"))

    options = {name: case[name] for name in ("mask_type", "window", "bottom_right", "softcap", "scale") if name in case}
    expected = in_layout(reference.attention(*map(exact.get, "qkv"), query_rows, key_rows, changes, **options))
    dy = torch.randn(expected.shape).to(device, dtype)
    dirty = [torch.full((2**size,), torch.nan, device=device) for size in range(8, 18) for _ in range(4)]
    del dirty  # what a kernel leaves unwritten is then NaN
    out = wrap(module)(*[in_layout(ours[name]) for name in "qkv"], mask, **call)
    assert out.dtype == dtype and out.is_contiguous()
    assert relative_error(out, expected) < TOLERANCES[dtype]
    gradients = torch.autograd.grad(out, list(ours.values()), dy)
    wanted = torch.autograd.grad(expected, list(exact.values()), dy.cpu().double())
    for name, actual, right in zip(ours, gradients, wanted, strict=True):
        assert relative_error(actual, right) < 2 * TOLERANCES[dtype], name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES)
def test_matches_float64(name, dtype, default_device):
    check_case(CASES[name], default_device, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["causal window", "padding with holes", "padded cross, bottom right", "packed", "packed with gaps"]
)
def test_half_precision_needs_no_dense_mask(name, default_device):
    with mock.patch.object(routes, "bounds_of", side_effect=AssertionError):
        check_case(CASES[name], default_device, torch.bfloat16, queries=300)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["softcap", "alibi, packed", "sinks", "off by one", "packed cross, top left"])
def test_long_sequences_go_through_flex_attention(name, default_device):
    torch.compiler.reset()
    with (
        mock.patch.object(routes, "MOST_DENSE_SCORES", 0),
        mock.patch.object(routes, "_dense", side_effect=AssertionError),
    ):
        for queries in (200, 333):
            check_case(CASES[name], default_device, torch.bfloat16, queries)


@pytest.mark.gpu
def test_a_large_dense_mask_is_not_silent(default_device):
    module, x = te.DotProductAttention(4, 16, attention_dropout=0.1, softcap=9.0), torch.ones(2100, 1, 4, 16).cuda()
    with pytest.warns(te.SlowPathWarning, match="every pair of tokens"):
        module(x, x, x)


@pytest.mark.parametrize("name", ["causal window", "padding with holes", "packed with gaps", "packed", "sinks"])
def test_compiles_without_a_break(name, default_device):
    torch.compiler.reset()
    backend = "inductor" if default_device.type == "cuda" else "aot_eager"
    wrap = lambda module: torch.compile(module, fullgraph=True, backend=backend)  # noqa: E731
    check_case(CASES[name], default_device, torch.bfloat16, wrap=wrap)


@pytest.mark.parametrize("options", [{}, {"window_size": (40, 0)}, {"softcap": 5.0}])
def test_dropout_keeps_the_mean_and_recomputes(options, default_device):
    module = te.DotProductAttention(4, 32, attention_dropout=0.25, **options)
    q = torch.randn(64, 8, 4, 32, device=default_device, dtype=torch.bfloat16, requires_grad=True)
    v = torch.ones_like(q, requires_grad=True)
    runs = []
    for recompute in (False, True):
        torch.manual_seed(1)
        out = module(q * 0.1, q, v, checkpoint_core_attention=recompute)
        runs.append((out, torch.autograd.grad(out.sum(), v)[0]))
    torch.testing.assert_close(*runs)
    assert abs(out.float().mean() - 1) < 0.02 and out.float().std() > 0.05
    assert module.eval()(q, q, v).float().std() < 0.01


def test_dropout_draws_from_the_tracker(default_device):
    tracker = mock.Mock(fork=mock.Mock(side_effect=contextlib.nullcontext))
    module = te.DotProductAttention(1, 8, attention_dropout=0.5, get_rng_state_tracker=lambda: tracker)
    x = torch.ones(3, 1, 1, 8, device=default_device)
    module(x, x, x), module.eval()(x, x, x)
    assert tracker.fork.call_count == 1


@pytest.mark.parametrize("name", ["causal", "arbitrary", "bias before the scale", "alibi"])
def test_padding_to_a_few_lengths_changes_no_result(name, default_device):
    lengths, attend = [], F.scaled_dot_product_attention

    def noting(query, *others, **keywords):
        lengths.append(query.shape[2])
        return attend(query, *others, **keywords)

    with mock.patch.object(buckets, "_plans_each_length"), mock.patch.object(F, "scaled_dot_product_attention", noting):
        for queries in (37, 128, 129):
            check_case(CASES[name], default_device, torch.bfloat16, queries)
    assert lengths == [128, 128, 256]


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_of_changing_layouts_are_right(compiled, default_device):
    """The same queries in memory, and so the same cuDNN plan, with the output in either order."""
    torch.compiler.reset()
    wrap = functools.partial(torch.compile, fullgraph=True, dynamic=False, disable=not compiled)
    for layout in ("bshd", "sbhd"):
        check_case({"mask_type": "causal", "layout": layout}, default_device, torch.bfloat16, 384, wrap)


@pytest.mark.parametrize("options", [{}, {"window_size": (5, 0)}])
def test_any_strides_and_offset(options, default_device):
    x = torch.randn(128, 2, 2, 35, device=default_device, dtype=torch.bfloat16)[..., 1:33]
    module = te.DotProductAttention(2, 32, **options)
    torch.testing.assert_close(module(x, x, x), module(*[x.contiguous()] * 3))


@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_a_bias_may_hide_every_key(softcap, default_device):
    x, bias = torch.ones(4, 1, 1, 8, device=default_device), torch.zeros(4, 4, device=default_device)
    bias[1:3, 1:], bias[1, 0] = -torch.inf, -torch.inf
    module = te.DotProductAttention(1, 8, softcap=softcap)
    out = module(x, x, x, core_attention_bias_type="post_scale_bias", core_attention_bias=bias)
    assert out[:, 0, 0].tolist() == pytest.approx([1, 0, 1, 1])


def test_the_keys_of_self_attention_have_the_gaps_of_the_queries(default_device):
    module, x = te.DotProductAttention(1, 8, None, 0.0, "thd", PADDED), torch.randn(12, 1, 8, device=default_device)
    totals, starts = totals_of([3, 4], default_device), totals_of([6, 6], default_device)
    call = {"cu_seqlens_q": totals, "cu_seqlens_q_padded": starts}
    torch.testing.assert_close(module(x, x, x, cu_seqlens_kv=totals.clone(), **call), module(x, x, x, **call))


def test_joined_layers_and_autocast(default_device):
    module, qkv = te.DotProductAttention(2, 8), torch.randn(5, 2, 3, 2, 8, device=default_device)
    expected = module(*qkv.unbind(2))
    torch.testing.assert_close(module(qkv_layer=qkv), expected)
    torch.testing.assert_close(
        module(qkv[:, :, 0], kv_layer=qkv[:, :, 1:].transpose(2, 3), qkv_interleave_dim=-2), expected
    )
    with torch.autocast(default_device.type, torch.bfloat16):
        assert module(qkv_layer=qkv, softcap=3.0).dtype == module(qkv_layer=qkv).dtype == torch.bfloat16


@pytest.mark.parametrize("mask_type", ["causal", "causal_bottom_right"])
@pytest.mark.parametrize("shapes", [((0, 2), (0, 2)), ((3, 0), (3, 0)), ((3, 2), (0, 2))])
def test_no_tokens(shapes, mask_type, default_device):
    q, k = (
        torch.ones(*shape, 2, 8, device=default_device, dtype=torch.bfloat16, requires_grad=True) for shape in shapes
    )
    out = te.DotProductAttention(2, 8, attn_mask_type=mask_type)(q, k, k)
    out.sum().backward()
    assert out.shape == (*shapes[0], 16) and not out.any() and not q.grad.any()


X, TOTALS = torch.ones(4, 2, 2, 8), torch.tensor([0, 3, 8], dtype=torch.int32)
THD = dict.fromkeys(("query_layer", "key_layer", "value_layer"), X.flatten(0, 1))
THD |= {"qkv_format": "thd", "attn_mask_type": "padding", "cu_seqlens_q": TOTALS}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ({"inference_params": object()}, NotImplementedError, "inference_params"),
        ({"fp8_output": True}, NotImplementedError, "fp8_output"),
        ({"score_mod": print}, NotImplementedError, "score_mod"),
        ({"is_causal": True}, TypeError, "is_causal"),
        ({"key_layer": X[..., :4]}, ValueError, r"key_layer.*\(2, 8\).*\(4, 2, 2, 4\)"),
        ({"key_layer": X.bfloat16()}, TypeError, "bfloat16"),
        ({"value_layer": X[:3]}, ValueError, "do not fit"),
        ({"attn_mask_type": "casual"}, ValueError, "casual"),
        ({"attn_mask_type": "padding"}, ValueError, "cu_seqlens_q, or an attention_mask"),
        ({"attn_mask_type": "padding", "attention_mask": torch.ones(2, 1, 1, 4)}, TypeError, "boolean"),
        ({"attn_mask_type": "padding", "attention_mask": X[:, 0] > 0}, ValueError, r"\(2, 1, 1, 4\)"),
        ({"attn_mask_type": "arbitrary"}, TypeError, "boolean"),
        ({"attn_mask_type": "arbitrary", "attention_mask": X > 0}, ValueError, "broadcast"),
        ({"window_size": (-2, 0)}, ValueError, "window_size"),
        ({"softcap": -1.0}, ValueError, "softcap"),
        ({"core_attention_bias": X}, ValueError, "takes no core_attention_bias"),
        ({"core_attention_bias_type": "post_scale_bias"}, ValueError, "needs a core_attention_bias"),
        ({"alibi_slopes": torch.ones(2)}, ValueError, "alibi"),
        ({"qkv_layer": X}, ValueError, "given again"),
        (THD | {"attn_mask_type": "causal"}, ValueError, "padding"),
        (THD | {"cu_seqlens_q": TOTALS.float()}, TypeError, "int32"),
        (THD | {"cu_seqlens_q": TOTALS + 1}, RuntimeError, "rise from 0"),
        (THD | {"cu_seqlens_q": TOTALS * 2}, RuntimeError, "within the tokens"),
        (THD | {"max_seqlen_q": 4}, RuntimeError, "max_seqlen"),
        (THD | {"cu_seqlens_kv": TOTALS // 2, "attn_mask_type": PADDED}, RuntimeError, "cross"),
        ({"cu_seqlens_kv": TOTALS}, ValueError, "need cu_seqlens_q"),
        (THD | {"pad_between_seqs": True}, ValueError, "cu_seqlens_q_padded"),
    ],
)
def test_bad_calls(call, error, words):
    with pytest.raises(error, match=words):
        te.DotProductAttention(2, 8)(**{"query_layer": X, "key_layer": X, "value_layer": X} | call)


def test_refused_and_unread_arguments():
    with pytest.raises(NotImplementedError, match="cp_group"):
        te.DotProductAttention(2, 8, cp_group=object())
    with pytest.raises(NotImplementedError, match="context parallelism"):
        te.DotProductAttention(2, 8).set_context_parallel_group(object(), [0], None)
    with pytest.raises(ValueError, match="softmax_scale"):
        te.DotProductAttention(2, 8, softmax_scale=0.0)
    with pytest.raises(ValueError, match="num_gqa_groups=2"):
        te.DotProductAttention(3, 8, 2)
    with pytest.warns(UserWarning, match="not read under the mask type 'causal_bottom_right'"):
        te.DotProductAttention(2, 8, attn_mask_type="causal_bottom_right")(X, X, X, X > 0)
