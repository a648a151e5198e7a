"""Exports under FSDP2, over gloo: `python -m tests.checkpoints.two_ranks FOLDER`."""

import datetime
import gc
import sys
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import te_norms as te
from tests.checkpoints.models import all_same, config_in, tensors_in, tiny


def stored(kind, recipe):
    model = tiny(kind).requires_grad_(False)
    te.quantize_weights(model, recipe)
    return model


def models():
    yield tiny(tie_word_embeddings=True)
    yield stored("qwen3_moe", "blockwise")  # its 11 experts make uneven shards, and 64 rows cut a block
    yield stored("llama", "current")
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    yield peft.get_peft_model(stored("llama", "rowwise"), lora, autocast_adapter_dtype=False).float()


def check(rank, folder):
    store, timeout = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(seconds=90)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    torch.manual_seed(0)
    for number, model in enumerate(models()):
        expected = {name: t.clone() for name, t in te.fp8_state_dict(model).items()}
        fully_shard(model.get_decoder().layers[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
        assert all_same(te.fp8_state_dict(model), expected), number
        te.export(model, folder / str(number))
        assert all_same(tensors_in(folder / str(number)), expected), number
        assert config_in(folder / str(number))["architectures"][0] in ("LlamaForCausalLM", "Qwen3MoeForCausalLM")
    with pytest.raises(FileExistsError):  # on both ranks
        te.export(model, folder / "0")
    with pytest.raises(ValueError, match=r"call te\.export on every rank"):
        model.get_base_model().save_pretrained(folder / "plain")
    dist.destroy_process_group()


if __name__ == "__main__":
    tiny()  # its imports, once for both ranks
    gc.freeze()
    torch.multiprocessing.start_processes(check, (Path(sys.argv[1]),), 2, start_method="fork")
