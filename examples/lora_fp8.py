"""Loads an FP8 checkpoint, tunes LoRA adapters on it, merges them, and exports the result for a server.

python examples/lora_fp8.py --steps 30

`--model` takes any causal LM. One that is not in FP8 yet, as the default is not, is first exported.
"""

import argparse
import filecmp
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoConfig, AutoTokenizer

import te_norms as te

HELD_OUT = 4  # sequences


def in_fp8(name: str, folder: Path) -> str | Path:
    if hasattr(AutoConfig.from_pretrained(name), "quantization_config"):
        return name
    subprocess.run([sys.executable, "-m", "te_norms", "export", name, folder], check=True)
    return folder


@torch.no_grad()
def loss_of(model: torch.nn.Module, ids: torch.Tensor) -> float:
    return model.eval()(input_ids=ids, labels=ids).loss.item()


def tune(model: torch.nn.Module, rows: torch.Tensor) -> None:
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-3)
    model.train()
    for ids in rows.split(1):
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
    reached = sum(adapter.grad is not None and bool(adapter.grad.any()) for adapter in adapters)
    print(f"adapter tensors with a gradient: {reached} of {len(adapters)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--save", type=Path, help="a new folder for the result")
    options = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    torch.manual_seed(0)

    text = "\n".join(topics[topic] for topic in sorted(topics))  # Python's language reference
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids[0]
    rows = ids.unfold(0, options.length, options.length).to(device)
    rows = rows[torch.randperm(len(rows))]
    held_out, training = rows[:HELD_OUT], rows[HELD_OUT : HELD_OUT + options.steps]

    with tempfile.TemporaryDirectory() as scratch:
        tuned, again = options.save or Path(scratch, "tuned"), Path(scratch, "again")
        model = te.load_pretrained(in_fp8(options.model, Path(scratch, "base")), device=device, dtype=dtype)
        print(f"held-out loss, as loaded: {loss_of(model, held_out):.3f}")

        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
        tune(model, training)
        print(f"held-out loss, with the adapters: {loss_of(model, held_out):.3f}")

        te.export(model.merge_and_unload(), tuned)
        model = te.load_pretrained(tuned, device=device)
        print(f"held-out loss, merged and exported: {loss_of(model, held_out):.3f}")

        te.export(model, again)
        same = all(filecmp.cmp(path, again / path.name, shallow=False) for path in tuned.iterdir() if path.is_file())
        print(f"load and export give the same bytes: {same}")


if __name__ == "__main__":
    main()
