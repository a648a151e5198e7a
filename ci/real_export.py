"""Measures what an export costs a pretrained model, on the CPU. It needs the `dev` extra and the network.

    python ci/real_export.py [--model NAME]

It fails unless the loss rises by less than 0.05, both in stock transformers and under `te.load_pretrained`.
"""

import argparse
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pydoc_data.topics import topics

import torch
import transformers

ALLOWED_RISE = 0.05
ROWS, LENGTH = 4, 256


@torch.no_grad()
def loss_of(model, name):
    """On Python's language reference, with the tokenizer that lies beside the weights."""
    text = "\n".join(topics[topic] for topic in sorted(topics))[: ROWS * LENGTH * 10]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    ids = ids[: ROWS * LENGTH].view(ROWS, LENGTH)
    return model(input_ids=ids, labels=ids, use_cache=False).loss.item()


def stock_loss(name, **options):
    assert "te_norms" not in sys.modules
    return loss_of(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options), name)


def check(name, folder):
    import te_norms as te  # not at the top, which the other process runs too

    format = te.export(transformers.AutoModelForCausalLM.from_pretrained(name), folder)
    config = transformers.FineGrainedFP8Config if format == "fp8" else transformers.CompressedTensorsConfig
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        before = other.submit(stock_loss, name).result()
        losses = {
            "transformers": other.submit(stock_loss, folder).result(),
            "transformers, dequantize=True": other.submit(
                stock_loss, folder, quantization_config=config(dequantize=True)
            ).result(),
        }
    losses["te.load_pretrained"] = loss_of(te.load_pretrained(folder, dtype=torch.float32), folder)
    print(f"{name}, exported as {format}\nbefore: {before:.4f}")
    for loader, loss in losses.items():
        print(f"{loader}: {loss:.4f} ({loss - before:+.4f})")
    return max(losses.values()) - before < ALLOWED_RISE


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    with tempfile.TemporaryDirectory() as scratch:
        passed = check(parser.parse_args().model, scratch)
    sys.exit(0 if passed else f"the loss rose by {ALLOWED_RISE} or more")
