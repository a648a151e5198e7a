import copy

import pytest
import torch

import te_norms as te
from tests.checkpoints.models import FORMATS, IDS, Q, all_same, config_in, decode, same, tensors_in, tiny, transformers

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint gets no tokenizer")


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**{"init_lora_weights": False} | options))


def test_active_adapters_are_merged_into_what_is_written_alone():
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    stock = tiny("qwen3_moe", dtype=torch.float32)
    plain = te.fp8_state_dict(copy.deepcopy(stock))
    model = with_lora(stock, target_modules=["q_proj", "lm_head"], target_parameters=experts)
    before = copy.deepcopy(model.state_dict())
    state = te.fp8_state_dict(torch.compile(model))
    assert all_same(model.state_dict(), before)
    with model.disable_adapter():
        assert all_same(te.fp8_state_dict(model), plain)
    model.merge_adapter()
    assert all_same(te.fp8_state_dict(model), state)
    assert all_same(te.fp8_state_dict(model.merge_and_unload()), state) and not same(state[Q], plain[Q])


def test_a_change_below_the_step_of_stored_weights_survives(tmp_path):
    te.export(tiny(), tmp_path)
    model = with_lora(te.load_pretrained(tmp_path), target_modules=["q_proj"], lora_alpha=0.05)
    delta = model.get_base_model().model.layers[0].self_attn.q_proj.get_delta_weight("default").detach()
    before, after = (decode(each, *FORMATS["fp8"])[Q] for each in (tensors_in(tmp_path), te.fp8_state_dict(model)))
    assert delta.abs().mean() < before.abs().mean() / 128  # a step is at least a 16th
    assert ((after - before) * delta).sum() / delta.square().sum() == pytest.approx(1, abs=0.15)


def test_a_tuned_head_is_untied(tmp_path):
    with pytest.warns(UserWarning, match="tie_word_embeddings"):
        model = with_lora(tiny(tie_word_embeddings=True), target_modules=["q_proj"], modules_to_save=["lm_head"])
    head = model.get_base_model().lm_head.modules_to_save["default"].weight
    head.data += 1
    te.export(model, tmp_path)
    assert same(tensors_in(tmp_path)["lm_head.weight"], head) and not config_in(tmp_path)["tie_word_embeddings"]
    assert model.config.tie_word_embeddings


def test_adapters_that_cannot_be_merged_are_refused():
    ia3 = peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[])
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    broken = with_lora(tiny(), target_modules=["q_proj"])
    broken.get_base_model().model.layers[0].self_attn.q_proj.lora_A["default"].weight.data[0, 0] = torch.nan
    for model, match in [
        (with_lora(tiny(), target_modules=["q_proj"], use_dora=True), "q_proj' has an adapter.*merge_and_unload"),
        (peft.get_peft_model(tiny(), ia3), "q_proj' has an adapter.*merge_and_unload"),
        (with_lora(tiny(), trainable_token_indices=[1]), "embed_tokens' has PEFT's TrainableTokensWrapper"),
        (peft.get_peft_model(tiny(), prompt), "learnt prompt"),
        (broken, f"adapters of '{Q}' have values that are not finite"),
    ]:
        with pytest.raises(ValueError, match=match):
            te.fp8_state_dict(model)


@pytest.mark.parametrize("lora", [True, False])
def test_trainer_tunes_a_loaded_model_and_resumes(lora, tmp_path):
    te.export(tiny(), tmp_path / "fp8")

    def train(steps, resume):
        model = te.load_pretrained(tmp_path / "fp8", dtype=torch.float32)
        model = with_lora(model, target_modules="all-linear", init_lora_weights=True) if lora else model
        options = {"learning_rate": 3e-3, "lr_scheduler_type": "constant", "logging_steps": 1, "report_to": []}
        arguments = transformers.TrainingArguments(tmp_path / "run", max_steps=steps, use_cpu=True, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in IDS])
        trainer.train(resume_from_checkpoint=resume)
        return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    train(2, False)
    model, losses = train(4, True)
    assert len(losses) == 4 and losses == sorted(losses, reverse=True) and losses[-1] < losses[0]
    assert not lora or all(p.any() for name, p in model.named_parameters() if "lora_B" in name)
    assert same(te.fp8_state_dict(model)[Q], tensors_in(tmp_path / "fp8")[Q]) != lora
