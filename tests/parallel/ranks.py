"""`python -m tests.parallel.ranks FOLDER WORLD_SIZE BACKEND DEVICE CHECK...`. Checks: `module.function-arg`."""

import datetime
import faulthandler
import gc
import importlib
import importlib.util
import json
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
import torch.multiprocessing

COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=90)


def _function(check):
    module, name = check.split("-")[0].split(".")
    return getattr(importlib.import_module(f"tests.parallel.{module}"), name)


def _join(store, rank, world_size, backend, device, generation):
    from torch.distributed.device_mesh import DeviceMesh

    prefixed = dist.PrefixStore(f"group {generation}", store)
    dist.init_process_group(backend, store=prefixed, rank=rank, world_size=world_size, timeout=COLLECTIVE_TIMEOUT)
    # `init_device_mesh` would start NCCL beside gloo, and NCCL refuses two ranks on one card.
    return DeviceMesh.from_group(dist.group.WORLD, device)


def _run_rank(rank, folder, world_size, backend, device, checks):
    faulthandler.enable()
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    store = dist.FileStore(str(folder / "store"), world_size)
    store.set_timeout(2 * COLLECTIVE_TIMEOUT)
    mesh = _join(store, rank, world_size, backend, device, "first")
    for check in checks:
        torch.manual_seed(0)
        error, start = "", time.perf_counter()
        try:
            world = SimpleNamespace(rank=rank, size=world_size, mesh=mesh, device=device, folder=folder)
            _function(check)(world, *check.split("-")[1:])
        except BaseException:  # pytest's failures are not Exceptions
            error = traceback.format_exc()
        result = {"error": error, "seconds": time.perf_counter() - start}
        (folder / f"{check}.{rank}.json").write_text(json.dumps(result))
        store.set(f"{check} {rank}", "failed" if error else "passed")
        if b"failed" in [store.get(f"{check} {other}") for other in range(world_size)]:
            dist.destroy_process_group()  # the ranks may be out of step
            mesh = _join(store, rank, world_size, backend, device, check)
    dist.destroy_process_group()


def main(folder, world_size, backend, device, *checks):
    if device == "cpu":
        if importlib.util.find_spec("triton") is not None:
            importlib.import_module("te_norms.runtime.interpreter").enable_interpreter()
        importlib.import_module("torch._dynamo")
        for check in checks:  # imported once, before the ranks are forked
            _function(check)
        gc.freeze()  # or each rank's garbage collections walk, and so copy, all of that
    arguments = Path(folder), int(world_size), backend, device, checks
    start_method = "fork" if device == "cpu" else "spawn"
    torch.multiprocessing.start_processes(_run_rank, arguments, int(world_size), start_method=start_method)


if __name__ == "__main__":
    main(*sys.argv[1:])
