"""The `train` command, as a user runs it."""

import functools
import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import FileSystemReader

from te_norms.cli import main
from te_norms.cli.train import loop, model
from te_norms.cli.train.arguments import RECIPE_NAMES

ROOT = Path(__file__).resolve().parents[2]
QUICK = ["--preset", "tiny", "--steps", "6", "--batch", "4", "--context", "16", "--layers", "1", "--quiet"]


@pytest.fixture
def options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("".join(f"{n} squared is {n * n}\n" for n in range(150)))
    return ["train", *QUICK, "--data", "text", "--json", "out.json", "--device", "cpu"]


def output():
    return json.loads(Path("out.json").read_text())


@pytest.fixture
def train(options):
    """Returns each run's training losses, then its held-out loss."""

    def train(more):
        assert main(options + more.split()) == 0
        return [run["training_losses"] + [run["held_out_loss"]] for run in output()["runs"]]

    return train


@pytest.fixture
def error_of(options, capsys):
    def error_of(more):
        assert main(options + more.split()) == 2
        return capsys.readouterr().err

    return error_of


def test_every_recipe_learns_as_bf16_does(train, capsys):
    bf16, *fp8, other_seed = train("--recipe all --bf16-seeds 1 --steps 12")
    assert bf16[-1] < 0.6 * bf16[0]
    # blockwise and mxfp8 may agree: powers of two round alike unless a value underflows.
    assert len({tuple(losses) for losses in (bf16, other_seed, *fp8[:-1])}) == 6
    for losses in fp8:
        assert losses != bf16
        assert losses == pytest.approx(bf16, rel=0.01)

    summary = output()["summary"]
    assert [summary[0]["lowest_loss"], summary[0]["highest_loss"]] == sorted([bf16[-1], other_seed[-1]])
    assert [row["loss_against_bf16"] for row in summary[1:]] == [losses[-1] / bf16[-1] - 1 for losses in fp8]
    assert all(row["tokens_per_second"] > 0 for row in summary)
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    for name, row in zip(RECIPE_NAMES, summary, strict=True):
        assert f"{row['held_out_loss']:.4f}" in lines[name]


def test_a_mixture_learns_in_fp8_as_in_bf16(train, capsys):
    bf16, fp8 = train("--experts 3")
    assert "(2 of 3 experts for each token)" in capsys.readouterr().out
    assert bf16[-1] < 0.8 * bf16[0]
    assert fp8 != bf16 and fp8 == pytest.approx(bf16, rel=0.01)


def test_the_routers_loss_trains_but_is_not_reported(train, monkeypatch):
    run = "--experts 3 --top-k 1 --recipe bf16 --steps 2"
    (usual,) = train(run)
    monkeypatch.setattr(model, "IMBALANCE_WEIGHT", 100.0)
    (heavy,) = train(run)
    assert heavy[0] == usual[0] and heavy[1] != usual[1] and heavy[-1] < 10


def test_a_mixture_resumes_as_itself_alone(train, error_of):
    saving = "--recipe delayed --steps 2 --checkpoint saved --resume"
    train(f"{saving} --experts 3 --stop-at 1")
    assert "experts was 3 and is 0" in error_of(saving)
    assert "top_k was 2 and is 1" in error_of(f"{saving} --experts 3 --top-k 1")
    assert train(f"{saving} --experts 3") == train("--recipe delayed --steps 2 --experts 3")


def test_progress_and_plot(options, capsys):
    pytest.importorskip("matplotlib")
    options.remove("--quiet")
    assert main([*options, "--recipe", "bf16", "--plot", "curves.svg"]) == 0
    assert "6/6" in capsys.readouterr().err
    assert "bf16, seed 0" in Path("curves.svg").read_text()


def test_parallel_jobs_change_no_result(train):
    assert train("--jobs 2") == train("")


@pytest.mark.parametrize(("size", "count"), [("--layers 3", 2), ("--experts 3 --steps 2", 1)])
def test_compiled_blocks_track_eager(train, monkeypatch, size, count):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    (compiled,), (eager,) = train(f"--recipe delayed {size} --compile"), train(f"--recipe delayed {size}")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + count  # the first block has no residual
    assert compiled == pytest.approx(eager, rel=1e-3)


def test_divergence_fails_and_leaves_valid_json(options, capsys):
    assert main([*options, "--recipe", "current", "--lr", "1e30"]) == 1
    assert "not finite in current-seed0" in capsys.readouterr().err
    assert output()["runs"][0]["held_out_loss"] is None


def test_a_resumed_run_is_bit_equal(train):
    recipes = "--recipe bf16 delayed mxfp8"
    assert [len(losses) for losses in train(f"{recipes} --checkpoint saved --stop-at 3")] == [4, 4, 4]
    whole = train(recipes)
    assert train(f"{recipes} --checkpoint saved --resume --save-every 2") == whole
    assert os.listdir("saved/delayed-seed0") == ["step-6"]
    assert train(f"{recipes} --checkpoint saved --resume") == whole  # with no step left


def test_checkpoints_keep_their_released_layout(train):
    """A change here needs a migration, or earlier checkpoints will not resume."""
    train("--recipe delayed --checkpoint saved --stop-at 1")
    folder = Path("saved/delayed-seed0/step-1")
    settings = json.loads((folder / "settings.json").read_text())
    assert settings == {
        "width": 64,
        "layers": 1,
        "heads": 2,
        "ffn": 128,
        "context": 16,
        "batch": 4,
        "steps": 6,
        "lr": 0.006,
        "held_out_batches": 32,
        "corpus_bytes": 2894,
        "corpus_sha256": hashlib.sha256(Path("text").read_bytes()).hexdigest(),
        "recipe": "delayed",
        "seed": 0,
    }
    files = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in (".metadata", "__0_0.distcp")}
    assert json.loads((folder / "checksums.json").read_text()) == {"step": 1} | files
    parameters = {
        "embedding.weight": (256, 64),
        "blocks.0.qkv.layer_norm_weight": (64,),
        "blocks.0.qkv.weight": (192, 64),
        "blocks.0.projection.weight": (64, 64),
        "blocks.0.mlp.layer_norm_weight": (64,),
        "blocks.0.mlp.fc1_weight": (256, 64),
        "blocks.0.mlp.fc2_weight": (64, 128),
        "norm.weight": (64,),
        "head.weight": (256, 64),
    }
    expected = {"losses": (1,)}
    for name, gemms in {"qkv": 1, "projection": 1, "mlp": 2}.items():
        expected[f"model.blocks.0.{name}._extra_state"] = (3 * gemms, 1027)
    for name, shape in parameters.items():
        state = f"optimizer.state.{name}"
        expected |= {f"model.{name}": shape, f"{state}.exp_avg": shape, f"{state}.exp_avg_sq": shape}
        expected[f"{state}.step"] = ()
    entries = FileSystemReader(folder).read_metadata().state_dict_metadata
    assert {key: entry.size for key, entry in entries.items() if "param_groups" not in key} == expected


@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt(), 130), (OSError(28, "No space left"), 2)])
def test_an_interrupted_save_leaves_the_previous_checkpoint(options, train, monkeypatch, fault, status):
    def contents():
        return {path.name: path.read_bytes() for path in Path("saved/delayed-seed0/step-2").iterdir()}

    def fail(*_, **__):
        raise fault

    saving = "--recipe delayed --checkpoint saved --resume"
    train(f"{saving} --stop-at 2")
    before = contents()
    with monkeypatch.context() as patch:
        patch.setattr("torch.distributed.checkpoint.FileSystemWriter.finish", fail)
        assert main(options + saving.split()) == status
    assert any(Path("saved/delayed-seed0/unfinished").iterdir())
    assert contents() == before
    assert train(saving) == train("--recipe delayed")


def test_a_wrong_or_damaged_checkpoint_is_refused(train, error_of):
    saving = "--recipe bf16 --checkpoint saved"
    train(f"{saving} --stop-at 1")
    assert "pass --resume" in error_of(saving)
    assert "steps was 6 and is 7" in error_of(f"{saving} --resume --steps 7")
    Path("other").write_text(Path("text").read_text().upper())
    assert "corpus_sha256 was" in error_of(f"{saving} --resume --data other")
    for name in ("__0_0.distcp", ".metadata", "settings.json"):
        Path("saved/bf16-seed0/step-1", name).write_text("damaged")
        assert "cannot read the checkpoint" in error_of(f"{saving} --resume")


def test_a_checkpoint_that_changed_after_its_save_is_refused(train, error_of, monkeypatch):
    saving, folder = "--recipe bf16 --checkpoint saved --resume", Path("saved/bf16-seed0/step-1")
    train(f"{saving} --stop-at 1")
    monkeypatch.delattr(loop, "build_model")
    for name in ("__0_0.distcp", ".metadata"):
        whole = (folder / name).read_bytes()
        middle = len(whole) // 2
        for damaged in (whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :], whole[:-1]):
            (folder / name).write_bytes(damaged)
            assert f"checksums.json disagrees on {name}\n" in error_of(saving)
        (folder / name).unlink()
        assert name in error_of(saving)
        (folder / name).write_bytes(whole)
    folder = folder.rename(folder.with_name("step-2"))
    assert "disagrees on step" in error_of(saving)
    (folder / "checksums.json").write_text("[]")
    assert "checksums.json must hold a JSON object" in error_of(saving)


RELEASED = "--recipe delayed --checkpoint saved --resume"


@pytest.fixture
def released_settings(options):
    """The settings file of a checkpoint that release 0.1.0 saved with `RELEASED`."""
    shutil.copytree(ROOT / "tests/data/saved_v1/train", "saved")
    return Path("saved/delayed-seed0/step-3/settings.json")


MALFORMED = {
    "must hold a JSON object, got [": lambda settings: json.dumps([settings]),
    "must hold a JSON object, got None": lambda _: "null",
    "settings.json is not valid JSON": lambda settings: json.dumps(settings)[:-1],
    "not valid JSON: maximum recursion": lambda _: "[" * 10**6,
    "width is missing": lambda _: "{}",
    "dropout is unknown": lambda settings: json.dumps(settings | {"dropout": 0.1}),
    "steps must be of type int, got '6'": lambda settings: json.dumps(settings | {"steps": "6"}),
    "layers must be of type int, got True": lambda settings: json.dumps(settings | {"layers": True}),
    "corpus_sha256 must be of type str, got []": lambda settings: json.dumps(settings | {"corpus_sha256": []}),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_malformed_settings_are_refused(released_settings, error_of, message):
    released_settings.write_text(MALFORMED[message](json.loads(released_settings.read_text())))
    assert message in error_of(RELEASED)


def test_a_dense_run_does_not_resume_as_a_mixture(released_settings, error_of):
    assert "experts was 0 and is 4" in error_of(f"{RELEASED} --experts 4")


def test_a_step_outside_the_run_is_refused(released_settings, error_of):
    released_settings.parent.rename("saved/delayed-seed0/step-7")
    assert "the run has steps 1 to 6" in error_of(RELEASED)


def test_a_released_run_on_a_windows_file_goes_on_with_its_bytes(released_settings, train, capsys):
    text = Path("text").read_text().replace("\n", "\r\n").encode("utf-8-sig")
    Path("text").write_bytes(text)
    corpus = {"corpus_bytes": len(text), "corpus_sha256": hashlib.sha256(text).hexdigest()}
    released_settings.write_text(json.dumps(json.loads(released_settings.read_text()) | corpus), "utf-8-sig")
    for stop, has_note in ((4, True), (5, False)):
        train(f"{RELEASED} --stop-at {stop}")
        assert corpus.items() <= output()["settings"].items()
        assert ("has no checksums" in capsys.readouterr().err) == has_note


def test_it_says_which_files_it_left_out(train, capsys):
    Path("folder").mkdir()
    shutil.copy("text", "folder")
    wide = [str(Path(f"folder/wide{n:02}")) for n in range(12)]
    for name in wide:
        Path(name).write_text("more text", "utf-16")
    train("--recipe bf16 --data folder --steps 1")
    assert f"must be saved as UTF-8): {', '.join(wide[:10])} and 2 more" in capsys.readouterr().err
    assert list(output()["corpus_notes"].values()) == [wide]


def test_it_starts_saves_and_resumes_at_once_for_any_steps(train):
    endless = f"--recipe bf16 --steps {sys.maxsize}"
    train(f"{endless} --checkpoint saved --stop-at 1")
    (resumed,) = train(f"{endless} --checkpoint saved --resume --stop-at 3")
    assert len(resumed) == 4 and [resumed] == train(f"{endless} --stop-at 3")


def test_an_endless_run_reaches_its_first_step(options, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "take_step", interrupt)
    options.remove("--quiet")
    assert main([*options, "--steps", str(sys.maxsize)]) == 130


def torchrun(ranks, *program):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    command = [sys.executable, *launch.split(), *program]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("size", ["", pytest.param("--experts 3", marks=pytest.mark.gpu)])
def test_fsdp_under_torchrun_matches_one_process_and_resumes_on_one(options, train, default_device, size):
    """Two ranks on gloo, or one on NCCL."""
    ranks = 1 if default_device.type == "cuda" else 2
    run = f"--recipe delayed --device {default_device.type} {size}"
    saving = "--checkpoint saved --stop-at 3 --save-every 2"
    result = torchrun(ranks, "-m", "te_norms", *options, *run.split(), *saving.split())
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(f"FSDP2 on {ranks} rank") == 1
    sharded = output()["runs"][0]["training_losses"]

    (resumed,), (alone,) = train(f"{run} --checkpoint saved --resume"), train(run)
    assert resumed[:3] == sharded
    assert resumed == pytest.approx(alone, rel=5e-3)


ABORT_BESIDE_GLOO = """
import atexit, os, pathlib, runpy

@atexit.register
def abort_beside_gloo():
    if any("gloo" in name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")):
        os.abort()

runpy.run_module("te_norms", run_name="__main__")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the names of threads from /proc")
def test_python_does_not_shut_down_beside_the_threads_of_gloo(options):
    """That aborts on a busy machine, now and then. Here it always does."""
    Path("program.py").write_text(ABORT_BESIDE_GLOO)
    result = torchrun(1, "program.py", *options, "--recipe", "bf16")
    assert result.returncode == 0, result.stderr
    assert "held-out loss" in result.stdout


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--data absent", "absent does not exist"),
        ("--data empty", "empty has no text"),
        ("--data binary", "binary has no text"),
        ("--data wide", "must be saved as UTF-8): wide"),
        ("--data folder", "folder has no text"),
        ("--context 4096", "corpus is too short"),
        ("--steps 0", "--steps must be positive"),
        (f"--steps {2**63}", "--steps must be at most"),
        ("--lr nan", "--lr must be positive"),
        ("--experts 0", "--experts must be positive"),
        ("--experts 4 --top-k 0", "--top-k must be positive"),
        ("--top-k 2", "--top-k needs --experts"),
        ("--experts 2 --top-k 3", "--top-k 3 is more than the number of experts, 2"),
        ("--seeds -1", "a seed must be"),
        ("--resume", "--resume needs --checkpoint"),
        ("--save-every 2", "--save-every needs --checkpoint"),
        ("--stop-at 7", "after the last step"),
        ("--checkpoint text", "cannot use text"),
        ("--json absent/out.json", "--json needs a file"),
        ("--plot curves.doc", "--plot"),
    ],
)
def test_bad_input_is_refused_before_training(error_of, monkeypatch, more, message):
    monkeypatch.delattr(loop, "build_model")
    Path("empty").touch()
    Path("binary").write_bytes(bytes(range(256)) * 64)
    Path("wide").write_text("text", "utf-16")
    Path("folder").mkdir()
    assert message in error_of(more)


@pytest.mark.parametrize(("more", "message"), [("--batch 5", "among 2 ranks"), ("--jobs 2", "under torchrun")])
def test_what_ranks_cannot_share_is_refused(error_of, monkeypatch, more, message):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert message in error_of(more)
