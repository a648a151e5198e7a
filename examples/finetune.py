"""Fine-tunes a small language model in FP8 with transformers' Trainer, on Python's own language reference.

python examples/finetune.py --steps 30

The default model runs anywhere, and is too narrow for FP8 to be faster. `--model` takes any causal LM.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import te_norms as te

HELD_OUT = 4  # sequences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--recipe", default="current")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--save", help="a folder for the result, which loads without te_norms")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    print(te.convert(model, options.recipe, fuse_head=True))  # the only line that FP8 needs

    ids = torch.tensor(tokenizer("\n".join(topics.values()), verbose=False).input_ids)
    rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, options.length, options.length)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            learning_rate=5e-5,
            bf16=torch.cuda.is_available(),
            logging_steps=5,
            save_strategy="no",
            report_to=[],
        )
        trainer = Trainer(model, arguments, train_dataset=rows[HELD_OUT:], eval_dataset=rows[:HELD_OUT])
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        print(f"held-out loss: {before:.3f} -> {trainer.evaluate()['eval_loss']:.3f}")
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
