"""Measures converted pretrained models on real text, on the CPU. It needs transformers, peft and the network.

    python ci/real_models.py [--models ...] [--recipes ...] [--steps N]

It fails unless each recipe raises the loss by less than 0.05, a short fine-tune under it lowers the loss on text that
it has not seen, and every LoRA tensor gets a gradient.
"""

import argparse
import sys
from pydoc_data.topics import topics

import peft
import torch
import transformers

import te_norms as te

MODELS = ("HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2")
RECIPES = ("delayed", "current", "rowwise", "blockwise", "mxfp8")
ALLOWED_RISE = 0.05
LENGTH, HELD_OUT_ROWS = 256, 4
LEARNING_RATE = 5e-5


def text_rows(name, count):
    """Python's language reference, as rows of tokens."""
    text = "\n".join(topics[topic] for topic in sorted(topics))[: count * LENGTH * 10]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
    return ids[: count * LENGTH].view(count, LENGTH)


def load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()  # no dropout


def batch_of(ids):
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def fine_tuned_loss(name, recipe, training, held_out):
    model = load(name)
    te.convert(model, recipe)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    for ids in training.split(1):
        model(**batch_of(ids)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return model(**batch_of(held_out)).loss.item()


def lora_tensors_with_gradients(name, ids):
    model = load(name)
    te.convert(model, "current")
    # With the usual zero `lora_B`, no `lora_A` can have a gradient at the first step.
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model(**batch_of(ids)).loss.backward()
    gradients = [parameter.grad for key, parameter in model.named_parameters() if "lora_" in key]
    return sum(g is not None and bool(g.isfinite().all() and g.any()) for g in gradients), len(gradients)


def check(name, recipes, steps):
    rows = text_rows(name, HELD_OUT_ROWS + steps)
    held_out, training = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:]
    comparison = te.compare(load(name), batch_of(held_out), recipes)
    print(f"\n{name}\n{comparison}", flush=True)
    passed = all(result.loss_change < ALLOWED_RISE for result in comparison.results.values())
    for recipe in (None, *recipes):
        before = comparison.loss if recipe is None else comparison[recipe].loss
        after = fine_tuned_loss(name, recipe, training, held_out)
        print(f"fine-tuned, {recipe or 'high precision'}: {before:.4f} -> {after:.4f}", flush=True)
        passed &= after < before
    reached, total = lora_tensors_with_gradients(name, training[:1])
    print(f"LoRA tensors with a gradient: {reached} of {total}", flush=True)
    return passed and reached == total > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--recipes", nargs="+", default=RECIPES, choices=RECIPES)
    parser.add_argument("--steps", type=int, default=12)
    options = parser.parse_args()
    failed = [name for name in options.models if not check(name, options.recipes, options.steps)]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
