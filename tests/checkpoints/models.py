"""Tiny models, and a reader and a writer of checkpoints that share no code with ours."""

import json

import pytest
import torch

transformers = pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file  # noqa: E402

FORMATS = {"fp8": ((128, 128), "_scale_inv"), "compressed-tensors": ((1, None), "_scale")}
Q = "model.layers.0.self_attn.q_proj.weight"
IDS = torch.arange(16).view(2, 8) * 3


def tiny(kind="llama", width=128, dtype=torch.bfloat16, **fields):
    sizes = {"vocab_size": 64, "hidden_size": width, "intermediate_size": 256, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": width // 2}
    experts = {
        "qwen3_moe": {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 128},  # 10 sorts before 2
        "mixtral": {"num_local_experts": 2},
        "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
    }
    config = transformers.AutoConfig.for_model(kind, **sizes | experts.get(kind, {}) | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() > 1:  # so that each scale differs
                weight *= torch.linspace(0.5, 2, weight.numel()).view(weight.shape)
    return model.eval()


def tensors_in(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def bytes_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def same(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*(t.flatten().view(torch.uint8) for t in (a, b)))


def all_same(a, b):
    return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)


def _spread(scales, block, shape):
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    height, width = (side or size for side, size in zip(block, shape, strict=True))
    grid = scales.view(-(-shape[0] // height), -1)
    return grid.repeat_interleave(height, 0).repeat_interleave(width, 1)[: shape[0], : shape[1]]


def decode(tensors, block, suffix):
    """In fp32, without the scales."""
    return {
        name: t.float() * _spread(tensors[name + suffix], block, t.shape) if name + suffix in tensors else t.float()
        for name, t in tensors.items()
        if not name.endswith(suffix)
    }


def stacked(tensors):
    """With the experts as transformers holds them."""
    result = {name.replace("block_sparse_moe", "mlp"): t for name, t in tensors.items() if ".experts." not in name}
    for stem in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
        parts = ("w1", "w3", "w2") if "sparse" in stem else ("gate_proj", "up_proj", "down_proj")
        count = sum(name.startswith(f"{stem}.experts.") for name in tensors) // 3
        gate, up, down = (torch.stack([tensors[f"{stem}.experts.{e}.{p}.weight"] for e in range(count)]) for p in parts)
        stem = stem.replace("block_sparse_moe", "mlp")
        result |= {f"{stem}.experts.gate_up_proj": torch.cat((gate, up), 1), f"{stem}.experts.down_proj": down}
    return result


def rewrite(folder, tensors, **fields):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config_in(folder) | fields))


def foreign(model, folder, quantization, block, suffix, scale_dtype=torch.float32, also=()):
    """Writes a checkpoint as other tools do, and returns its tensors."""
    model.save_pretrained(folder)
    tensors = {name: t.clone() for name, t in tensors_in(folder).items()}
    for name, weight in list(tensors.items()):
        if name.endswith("_proj.weight") or name in also:
            height, width = (side or size for side, size in zip(block, weight.shape, strict=True))
            amax = torch.nn.functional.max_pool2d(weight.float().abs()[None], (height, width), ceil_mode=True)[0]
            scales = ((amax / 448).log2().ceil() + 127 if scale_dtype == torch.uint8 else amax / 448).to(scale_dtype)
            codes = (weight.float() / _spread(scales, block, weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors |= {name: codes, name + suffix: scales.squeeze() if block == (None, None) else scales}
    rewrite(folder, tensors, quantization_config=quantization)
    return tensors
