"""Converts a tiny model of every causal LM in transformers, with no recipe, and compares it with the original.

python -m ci.convert_all [model_type ...]

It fails if a conversion raises, or moves the logits, the loss or a gradient by more than fp32 rounding. A step
in FP8 follows, which must be finite.
"""

import argparse
import contextlib
import copy
import sys
import warnings
from collections import Counter
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import te_norms as te
from te_norms.modules.conversion.converted_experts import ConvertedExperts
from te_norms.modules.conversion.experts_probe import has_experts_interface

TOLERANCE = 1e-4
_MAX_PARAMETERS = 30_000_000
_SIZES = {
    64: "hidden_size n_embd d_model dim embed_dim emb_dim embedding_size word_embed_proj_dim lru_width",
    96: "intermediate_size n_inner ffn_dim d_ff dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "kv_lora_rank q_lora_rank moe_shared_expert_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "linear_num_key_heads linear_num_value_heads num_key_value_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    16: "head_dim v_head_dim kv_channels mamba_d_state state_size ssm_state_size mamba_d_head mamba_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_chunk_size chunk_size mamba_n_heads mamba_num_heads",
    2: "num_experts_per_tok moe_topk moe_k",
    1: "n_groups n_group topk_group first_k_dense_replace",
    128: "mamba_d_ssm vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}


class Outcome(NamedTuple):
    error: float  # the largest relative one
    fused_norms: bool
    fused_layers: bool
    fused_head: bool
    attention_blocks: bool
    fp8_experts: bool
    experts_left: frozenset[str]  # the reasons


def _shrunk(settings: dict[str, Any], fill: bool) -> dict[str, Any]:
    """The changes that make a configuration tiny. `fill` also sets the sizes that it leaves open."""
    changes, layers = {}, settings.get("num_hidden_layers")
    for name, value in settings.items():
        if name in SIZES and (type(value) is int or (fill and value is None)):
            changes[name] = SIZES[name]
        elif fill and name == "is_decoder":
            changes[name] = True
        elif name.endswith("token_id") and type(value) is int and value >= SIZES["vocab_size"]:
            changes[name] = 1
        elif isinstance(value, list) and len(value) == layers:
            changes[name] = value[: SIZES["num_hidden_layers"]]
        elif isinstance(value, dict) and name.endswith("config") and _shrunk(value, fill):
            changes[name] = value | _shrunk(value, fill)
    if "qk_rope_head_dim" in changes:  # these derive it
        changes.pop("head_dim", None)
    return changes


def tiny_model(model_type: str, fill: bool = False) -> nn.Module:
    config = transformers.AutoConfig.for_model(model_type)
    config = transformers.AutoConfig.for_model(model_type, **_shrunk(config.to_dict(), fill))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).float().train()
    with torch.no_grad():  # a norm's weight of ones or zeros would hide a mistake
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.2 if parameter.dim() == 1 else 0.03)
    return model


def step(model: nn.Module) -> dict[str, Tensor]:
    torch.manual_seed(0)
    ids = torch.randint(2, 100, (2, 8))
    model.zero_grad()
    out = model(input_ids=ids, labels=ids.clone(), use_cache=False)
    out.loss.backward()
    results = {"loss": out.loss, "logits": out.logits} | {name: p.grad for name, p in model.named_parameters()}
    return {name: value.detach() for name, value in results.items() if value is not None}


def _error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """Tensor by tensor. A gradient that is zero but for rounding is measured against the largest one."""
    if expected.keys() - {"logits"} != actual.keys() - {"logits"}:
        return float("inf")
    floor = 1e-2 * max(value.norm() for name, value in expected.items() if name not in ("loss", "logits"))
    errors = [(actual[name] - expected[name]).norm() / expected[name].norm().clamp(min=floor) for name in actual]
    return float(torch.stack(errors).nan_to_num(float("inf")).max())


def _built(model_type: str) -> tuple[nn.Module, dict[str, Tensor]]:
    with contextlib.suppress(Exception):
        return (model := tiny_model(model_type)), step(model)
    return (model := tiny_model(model_type, fill=True)), step(model)


def _own_rounding(model_type: str) -> float:
    """How far the original in fp32 is from itself in float64. A few models amplify rounding errors."""
    model, expected = _built(model_type)
    with contextlib.suppress(RuntimeError):
        return _error(expected, step(model.double()))
    return 0.0


def compare(model: nn.Module, expected: dict[str, Tensor]) -> Outcome:
    report = te.convert(model, None)
    actual = step(model)
    error = _error(actual, expected) if "logits" in actual else float("inf")
    te.convert(model, None, fuse_head=True)
    fused = step(model)
    te.convert(model, "current")
    if not all(value.isfinite().all() for value in step(model).values()):
        raise ValueError("a step in FP8 is not finite")
    reasons = [entry.reason for entry in report.entries if entry.action == "fused"]
    norms, layers = (any(r.startswith(start) for r in reasons) for start in (("norm", "add + norm"), "attention"))
    blocks = any("RoPE in one block" in reason for reason in reasons)
    experts = any(isinstance(module, ConvertedExperts) for module in model.modules())
    stacks = {name for name, module in model.named_modules() if has_experts_interface(module)}
    left = [entry for entry in report.entries if entry.action == "left alone"]
    why = frozenset(entry.reason for entry in left if entry.name in stacks or entry.reason.startswith("experts"))
    return Outcome(max(error, _error(fused, expected)), norms, layers, "logits" not in fused, blocks, experts, why)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    counts: Counter[str] = Counter()
    for model_type in parser.parse_args().model_types:
        counts["tried"] += 1
        try:
            with contextlib.redirect_stdout(None):
                model, expected = _built(model_type)
            if not _error(step(model), expected) < TOLERANCE / 10:
                raise ValueError("two of its own steps differ, or are not finite")
        except Exception as error:
            print(f"{model_type:28} not built: {' '.join(str(error).split())[:80]}", flush=True)
            continue
        counts["built"] += 1
        try:
            outcome = compare(model, expected)
        except Exception as error:
            counts["failed"] += 1
            print(f"{model_type:28} FAILED: {error!r}", flush=True)
            continue
        found = [name.replace("_", " ") for name in Outcome._fields[1:] if getattr(outcome, name)]
        counts.update(found)
        found += sorted(outcome.experts_left)
        if outcome.error > TOLERANCE:
            own = _own_rounding(model_type)
            failed = not outcome.error < min(own, 10 * TOLERANCE)
            counts["failed"] += failed
            found.append(f"{'FAILED: ' * failed}the original is {own:.0e} from float64")
        print(f"{model_type:28} {outcome.error:.0e} {', '.join(found)}", flush=True)
    names = "tried", "built", "fused norms", "fused layers", "attention blocks", "fused head", "fp8 experts"
    names += "experts left", "failed"
    print(f"transformers {transformers.__version__}: " + ", ".join(f"{counts[name]} {name}" for name in names))
    return int(counts["failed"] > 0 or not counts["built"])


if __name__ == "__main__":
    sys.exit(main())
