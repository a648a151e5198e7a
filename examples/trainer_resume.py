"""Resumes a converted model under delayed scaling from a Trainer checkpoint, bit for bit."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainerCallback, TrainingArguments

import te_norms as te


class KeepScales(TrainerCallback):
    """Keeps the scales in a file of their own in each checkpoint. Give it the checkpoint that the run resumes from."""

    def __init__(self, resume_from: str | None = None) -> None:
        self.resume_from = resume_from

    def on_save(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        te.update_scales(model)  # on every rank, so that all hold the same state
        if args.should_save:
            path = Path(args.output_dir, f"checkpoint-{state.global_step}", "fp8_scales.pt")
            torch.save(te.scaling_state_dict(model), path)

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        if self.resume_from is not None:  # the Trainer has loaded the weights by now
            te.load_scaling_state_dict(model, torch.load(Path(self.resume_from, "fp8_scales.pt"), map_location="cpu"))


def train(folder: str, resume_from: str | None = None) -> list[torch.Tensor]:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=64, **sizes), attn_implementation="eager")
    te.convert(model, "delayed")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (48, 16))]
    args = TrainingArguments(folder, max_steps=6, save_steps=3, learning_rate=1e-2, report_to=[], disable_tqdm=True)
    Trainer(model, args, train_dataset=rows, callbacks=[KeepScales(resume_from)]).train(resume_from)
    return list(model.parameters())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        whole, resumed = train(folder), train(folder, f"{folder}/checkpoint-3")
    print("the resumed run equals the whole one:", all(map(torch.equal, whole, resumed)))
