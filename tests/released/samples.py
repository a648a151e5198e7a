"""What users save, and the command that saves a sample of each: `python -m tests.released.samples FOLDER`.

Run it with the oldest supported torch and transformers, whenever a release changes what a pickle holds.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import te_norms as te
import te_norms.testing
from te_norms.cli import main
from tests.conversion.mixtures import experts_of, mixture, routed
from tests.conversion.models import tiny, tokens

CORPUS = "".join(f"{n} squared is {n * n}\n" for n in range(150))
TRAIN = "train --preset tiny --steps 6 --batch 4 --context 16 --layers 1 --quiet --device cpu --recipe delayed"
RECIPE = te.recipe.DelayedScaling(amax_history_len=4)


def native():
    ops = te.ops.RMSNorm(32), te.ops.Linear(32, 64), te.ops.SwiGLU(), te.ops.Quantize(), te.ops.Linear(32, 32)
    model = nn.Sequential(
        te.LayerNormLinear(32, 32, parameters_split=("query", "key"), zero_centered_gamma=True),
        te.LayerNormMLP(32, 48, 1e-3, activation="clamped_swiglu", normalization="RMSNorm", checkpoint=True),
        te.LayerNormMLP(32, 48, save_fc1_output_in_fp8=True),
        te.ops.Sequential(*ops),
        te.PolyNorm(),
        te.LayerNorm(32),
        te.Linear(32, 32, bias=False, save_original_input=True),
    )
    te.set_recipe(model, RECIPE)
    return model


def converted(model):
    te.convert(model, RECIPE, fuse_head=hasattr(model, "config"))
    return model


MODELS = {
    "native": native,
    "encoder": lambda: converted(nn.TransformerEncoderLayer(32, 2, 48, 0.0, batch_first=True)),
    "llama": lambda: converted(tiny("llama", num_hidden_layers=1)),
}


def loss_of(model, step):
    if hasattr(model, "config"):
        return model(input_ids=tokens(seed=step), labels=tokens(seed=step), use_cache=False).loss
    x = torch.randn(2, 9, 32, generator=torch.Generator().manual_seed(step))
    return (model(x) - x).square().mean()


def train_on(model, steps):
    """The loss of each step of plain gradient descent."""
    losses = []
    for step in steps:
        loss = loss_of(model, step)
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.05).step()
        model.zero_grad()
        losses.append(loss.item())
    return losses


def public_names():
    packages = te, te.recipe, te.ops, te.compat, te.parallel, te_norms.testing
    return {f"{package.__name__}.{name}": getattr(package, name) for package in packages for name in package.__all__}


def pickles_by_name(value):
    """True of a function or a class, but not of a strategy that Hypothesis has wrapped."""
    return callable(value) and "<locals>" not in getattr(value, "__qualname__", "<locals>")


def with_result(module, *arguments):
    te.convert(module, RECIPE)
    with torch.no_grad():
        return module, arguments, module(*arguments)


def other_objects():
    x = torch.randn(4, 64)
    quantizer = te.MXFP8Quantizer(te.DType.kFloat8E5M2, scale_rounding="floor")
    layer = te.Linear(64, 16)
    with te.monitor(layer) as monitor, te.autocast():
        layer(x)
    transformer = te.TransformerLayer(64, 16, 2, 1, attn_input_format="bshd", qk_norm_type="RMSNorm").eval()
    rope = te.RotaryPositionEmbedding(32)
    return {
        "x": x,
        "experts": with_result(te.Experts(3, 64, 16, bias=True), x, torch.tensor([[0], [1], [2], [0]]), x[:, :1]),
        "grouped": with_result(te.GroupedLinear(3, 64, 16), x, [1, 0, 3]),
        "transformer": (transformer, rope, transformer(x[None], rotary_pos_emb=rope(4)).detach()),
        "public names": {name: value for name, value in public_names().items() if pickles_by_name(value)},
        "quantizer": quantizer,
        "quantized": quantizer(x),
        "recipe": te.recipe.Float8BlockScaling(use_f32_scales=True),
        "shard": te.LayerNormMLP(16, 32, set_parallel_mode=True, tp_size=2, sequence_parallel=True),
        "comparison": te.compare(layer, x, "current"),
        "statistics": monitor.stats(),
        "report": te.convert(nn.Sequential(nn.Linear(4, 4))),
    }


def stored_lora():
    """A layer with weights in FP8 and a merged adapter; its state dict; and a result."""
    import peft

    layer = nn.TransformerEncoderLayer(32, 2, 48, 0.0)
    config = peft.LoraConfig(target_modules=["linear1", "linear2"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, layer)
    te.convert(layer, "blockwise", evaluation="cached")
    te.quantize_weights(layer)
    layer.linear2.merge()
    return layer, layer.state_dict(), loss_of(layer, 0).item()


def run_train(checkpoints, *options):
    """Runs the `train` command in the current folder, and returns its training losses."""
    Path("text").write_text(CORPUS)
    status = main([*TRAIN.split(), "--data", "text", "--json", "out.json", "--checkpoint", str(checkpoints), *options])
    assert status == 0
    return json.loads(Path("out.json").read_text())["runs"][0]["training_losses"]


def save(folder):
    folder.mkdir(parents=True)
    losses = {}
    for name, build in MODELS.items():
        torch.manual_seed(0)
        model = build()
        train_on(model, range(3))
        torch.save(model, folder / f"{name}.pt")
        losses[name] = train_on(model, range(3, 6))
    torch.save(other_objects(), folder / "objects.pt")
    arguments = [each.detach() for each in routed("cpu")]
    torch.save(with_result(experts_of(mixture("gpt_oss")), *arguments), folder / "converted_experts.pt")
    torch.save(stored_lora(), folder / "stored_lora.pt")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        run_train("saved", "--stop-at", "3")
        losses["train"] = run_train("whole")
        shutil.move("saved", folder / "train")
    (folder / "losses.json").write_text(json.dumps(losses, indent=1) + "\n")


if __name__ == "__main__":
    save(Path(sys.argv[1]).resolve())
