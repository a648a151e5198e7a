"""Programs written for Transformer Engine. They share one process, since frameworks remember what was installed.

Run as `te-norms run -m tests.alias.programs FILE`, in an empty folder. FILE gets what each measured, as JSON.
"""

import contextlib
import importlib.util
import json
import sys
import traceback
from pathlib import Path

import torch
import transformer_engine.pytorch as te
from torch import nn
from transformer_engine.common.recipe import DelayedScaling, Format

from tests.alias.support import fp8_gemms

STEPS, WIDTH = 8, 64
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PROGRAMS = {}


def program(*needs):
    def register(function):
        PROGRAMS[function.__name__] = function, needs
        return function

    return register


def plain_model():
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))


def regression(model, x):
    return (model(x).float() - x.float().roll(1, -1)).square().mean()


def adam(model):
    return torch.optim.Adam([parameter for parameter in model.parameters() if parameter.requires_grad], 1e-2)


def train(optimizer, loss_of, backward=torch.Tensor.backward, context=contextlib.nullcontext):
    losses = []
    for _ in range(STEPS):
        with context():
            loss = loss_of()
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def delayed():
    return te.fp8_autocast(fp8_recipe=DelayedScaling(fp8_format=Format.HYBRID, amax_history_len=16))


def scaled_layers(model):
    """Those that hold delayed scales."""
    return [key.removesuffix("._extra_state") for key in model.state_dict() if key.endswith("_extra_state")]


def with_accelerate(model, loss_of, handlers=None):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    accelerator = Accelerator(mixed_precision="fp8", kwargs_handlers=handlers)
    model, optimizer = accelerator.prepare(model, adam(model))
    losses = train(optimizer, lambda: loss_of(model), accelerator.backward)
    accelerator.save_state("accelerate")
    accelerator.load_state("accelerate")
    with torch.no_grad():
        loss_of(model.eval())  # in high precision, so it adds no FP8 GEMM
    return {"losses": losses, "scaled": scaled_layers(model)}


@program("accelerate")
def accelerate(x):
    return with_accelerate(plain_model(), lambda model: regression(model, x))


@program("accelerate")
def accelerate_with_a_recipe(x):
    from accelerate.utils import TERecipeKwargs

    model, recipe = plain_model(), TERecipeKwargs(fp8_format="E4M3", amax_history_len=4, amax_compute_algo="max")
    result = with_accelerate(model, lambda model: regression(model, x), [recipe])
    assert model.state_dict()["1._extra_state"].shape[1] == 3 + 4
    return result


def with_fabric(build, x, **options):
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator=DEVICE.type, devices=1, **options)
    with fabric.init_module():
        model = build()
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(adam(model))
    return {"losses": train(optimizer, lambda: regression(model, x), fabric.backward), "scaled": scaled_layers(model)}


@program("lightning")
def fabric(x):
    return with_fabric(plain_model, x, precision="transformer-engine")


@program("lightning")
def fabric_replacing_classes(x):
    from lightning.fabric.plugins import TransformerEnginePrecision

    recipe = {"fp8_format": "HYBRID", "amax_history_len": 16, "amax_compute_algo": "max"}
    plugin = TransformerEnginePrecision(weights_dtype=torch.bfloat16, recipe=recipe, replace_layers=True)
    return with_fabric(plain_model, x, plugins=plugin)


@program("lightning")
def fabric_with_a_plain_head(x):
    def build():
        return nn.Sequential(te.LayerNormMLP(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH))

    return with_fabric(build, x, precision="transformer-engine")


@program("lightning")
def lightning_trainer(x):
    import lightning

    losses = []

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = plain_model()
            self.strict_loading = False  # Lightning loads a checkpoint before it replaces the layers

        def training_step(self, batch):
            loss = regression(self.net, batch)
            losses.append(loss.item())
            return loss

        def validation_step(self, batch):
            return regression(self.net, batch)

        def configure_optimizers(self):
            return adam(self)

    batches = torch.utils.data.DataLoader([x.cpu()], batch_size=None)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    for epochs, resumed in ((STEPS // 2, None), (STEPS, "lightning.ckpt")):
        task = Task()
        options = {"accelerator": DEVICE.type, "devices": 1, "max_epochs": epochs, **quiet}
        trainer = lightning.Trainer(precision="transformer-engine", **options)
        trainer.fit(task, batches, batches, ckpt_path=resumed)
        trainer.save_checkpoint("lightning.ckpt")
    return {"losses": losses, "scaled": scaled_layers(task.net)}


@program()
def transformer_layer(x):
    """What the getting-started guide ends with."""
    layer = te.TransformerLayer(WIDTH, 2 * WIDTH, 4, hidden_dropout=0.0, attention_dropout=0.0).bfloat16()
    sequences = x.view(16, 2, WIDTH).bfloat16()
    losses = train(adam(layer), lambda: regression(layer, sequences), context=delayed)
    return {"losses": losses, "scaled": scaled_layers(layer)}


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=WIDTH, num_hidden_layers=1, use_cache=False, **sizes)
    tokens = torch.randint(WIDTH, (2, 16), device=DEVICE)
    return LlamaForCausalLM(config).to(DEVICE), lambda model: model(input_ids=tokens, labels=tokens).loss


@program("accelerate", "transformers")
def llama_of_transformer_layers(_):
    """The Llama tutorial's way: a subclass takes the decoder layer's place, and Accelerate does the rest."""
    from transformer_engine.pytorch.attention import RotaryPositionEmbedding

    class Decoder(te.TransformerLayer):
        def __init__(self):
            llama = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False, "attn_input_format": "bshd"}
            super().__init__(WIDTH, 2 * WIDTH, 4, num_gqa_groups=2, hidden_dropout=0, attention_dropout=0, **llama)
            self.angles = RotaryPositionEmbedding(WIDTH // 4)(max_seq_len=64).to(DEVICE)

        def forward(self, hidden_states, attention_mask=None, **_):
            return super().forward(hidden_states, attention_mask=attention_mask, rotary_pos_emb=self.angles)

    model, loss_of = tiny_llama()
    model.model.layers[0] = Decoder()
    return with_accelerate(model.bfloat16(), loss_of)


@program("peft")
def lora_on_their_layers(x):
    from peft import LoraConfig, get_peft_model

    model = nn.Sequential(te.LayerNormLinear(WIDTH, WIDTH), nn.GELU(), te.Linear(WIDTH, WIDTH))
    tuned = get_peft_model(model, LoraConfig(target_modules=["0", "2"], lora_alpha=32))
    losses = train(adam(tuned), lambda: regression(tuned, x), context=te.autocast)
    torch.testing.assert_close(regression(tuned, x), regression(tuned.merge_and_unload(), x))
    return {"losses": losses, "scaled": []}


@program("peft", "transformers")
def lora_on_a_converted_model(_):
    """PEFT must not take converted layers for Transformer Engine's, whose adapters it cannot merge."""
    from peft import LoraConfig, get_peft_model

    import te_norms

    model, loss_of = tiny_llama()
    te_norms.convert(model, "current")
    tuned = get_peft_model(model, LoraConfig(target_modules=["q_proj", "down_proj"], lora_alpha=32))
    losses = train(adam(tuned), lambda: loss_of(tuned))
    before, after = loss_of(tuned).item(), loss_of(tuned.merge_and_unload()).item()
    assert abs(after - before) < 0.02 * before, (before, after)
    return {"losses": losses, "scaled": []}


def outcome(function, needs):
    if missing := [name for name in needs if importlib.util.find_spec(name) is None]:
        return {"missing": missing}
    torch.manual_seed(0)
    try:
        with fp8_gemms() as routes:
            return function(torch.randn(32, WIDTH, device=DEVICE)) | {"routes": routes}
    except Exception:
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    sys.modules["torchao"] = None  # Accelerate would choose it
    Path(sys.argv[1]).write_text(json.dumps({name: outcome(*entry) for name, entry in PROGRAMS.items()}))
