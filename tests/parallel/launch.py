"""Starts the ranks once for a list of checks, and keeps each check's result for whichever test asks for it."""

import fcntl
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TIME_LIMIT = 420


def _start(folder, world_size, backend, device, checks):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", "tests.parallel.ranks", folder, str(world_size), backend, device, *checks]
    with open(folder / "log", "w") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            process.wait(TIME_LIMIT)
        except subprocess.TimeoutExpired:
            print(f"stopped after {TIME_LIMIT} s", file=log)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def run_once(tmp_path_factory, name, world_size, checks, backend="gloo", device="cpu"):
    """The folder of the results. The first pytest-xdist worker to get here runs the ranks, and the others wait."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"ranks-{name}"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "log").exists():
            _start(folder, world_size, backend, device, checks)
    return folder


def assert_passed(folder, world_size, *checks):
    problems = []
    for check in checks:
        for rank in range(world_size):
            result = folder / f"{check}.{rank}.json"
            if not result.exists():
                problems.append(f"{check} did not finish on rank {rank}:\n{(folder / 'log').read_text()[-4000:]}")
            elif error := json.loads(result.read_text())["error"]:
                problems.append(f"{check} failed on rank {rank}:\n{error}")
    if problems:
        pytest.fail("\n".join(problems), pytrace=False)
