"""The report accounts for every weight."""

import pytest
import torch
from torch import nn

import te_norms as te
from tests.conversion.models import tiny

ATTENTION, HEAD = 48 * (32 + 16 + 16 + 32), 48 * 61


@pytest.mark.parametrize("include_head", [False, True])
def test_a_tied_head_counts_as_work(include_head):
    model, layers = tiny("llama"), 2 * (ATTENTION + 3 * 48 * 80)
    share = te.convert(model, include_head=include_head).fp8_share
    assert share == pytest.approx(1 if include_head else layers / (layers + HEAD))
    assert te.convert(model, None).fp8_share == 0


def test_experts_count_by_the_share_that_a_token_uses():
    model = tiny("qwen2_moe", num_hidden_layers=1)
    report = te.convert(model)
    dense, experts, routers = ATTENTION * 24 // 16 + 3 * 48 * 32, 2 * 3 * 48 * 32, 48 * (4 + 1)
    assert report.fp8_share == pytest.approx((dense + experts) / (dense + experts + routers + HEAD))
    assert sum("router" in entry.reason for entry in report.entries) == 2
    assert type(model.model.layers[0].mlp.shared_expert_gate) is nn.Linear
    skipped = te.convert(model, skip="experts")
    assert skipped.fp8_share == pytest.approx(dense / (dense + experts + routers + HEAD))


def test_a_plain_linear_router_is_known_by_its_shape():
    block = nn.ModuleDict({"pick": nn.Linear(16, 4), "ffns": nn.ModuleList(nn.Linear(16, 16) for _ in range(4))})
    block.top_k = 1
    report = te.convert(block)
    assert report["pick"].reason == "a router, which is never cast"
    assert report.fp8_share == pytest.approx(256 / (256 + 64))


def test_weights_outside_linear_layers_have_rows():
    report = te.convert(nn.TransformerEncoderLayer(24, 2, 48))
    assert report["self_attn.in_proj_weight"].action == "left alone"
    assert report.fp8_share == pytest.approx(0.5)


def test_skip_small_judges_projections_that_share_a_cast_together():
    transformers = pytest.importorskip("transformers")
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        wide, narrow = (
            transformers.LlamaModel(transformers.LlamaConfig(hidden_size=n, intermediate_size=4 * n, **sizes))
            for n in (2048, 512)
        )
    te.convert(narrow)
    report = te.convert(nn.ModuleList([wide, narrow]), skip_small=True)
    assert report["0.layers.0.self_attn.k_proj"].action == "fused"
    assert {entry.reason for entry in report.entries if entry.name[0] == "1"} == {"too small to gain from FP8"}
    assert "Fused" not in repr(narrow) and "FP8" not in repr(narrow)
