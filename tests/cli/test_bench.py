"""The benchmark harness: at tiny sizes on the CPU, and on a few real rows where there is a GPU."""

import dataclasses
import importlib.util
import itertools
import json
import statistics
import threading

import pytest
import torch

from te_norms.cli import bench, main
from te_norms.cli.bench import blocks, experts, kernel_ops, kernels, modules, moe_layers, peers, timing, warm
from te_norms.cli.bench.plan import OURS, Entrant, Row, Settings, Work
from te_norms.cli.bench.report import Report
from te_norms.cli.bench.tables import TABLES, Table
from te_norms.quantization.recipes import RECIPES

CPU = torch.device("cpu")
TINY = Settings(CPU, widths=(4096,), rounds=1, layers=1, buffer_sets=2, shrink=128)


def run_tiny(tmp_path, table, profile=False, **changes):
    status = bench.benchmark(dataclasses.replace(TINY, **changes), [table], tmp_path / "out.json", profile)
    return status, json.loads((tmp_path / "out.json").read_text())


def rows_of(data, table):
    return {row["label"]: row["contenders"] for row in data["tables"][table]["rows"]}


def errors_in(data):
    rows = [row for table in data["tables"].values() for row in table["rows"]]
    return [cell["traceback"] for row in rows for cell in row["contenders"].values() if "error" in cell]


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def test_kernel_table_has_every_op(tmp_path, capsys):
    status, data = run_tiny(tmp_path, "kernels")
    assert (status, errors_in(data), data["complete"]) == (0, [], True)
    assert tuple(rows_of(data, "kernels")) == kernels.OPS
    assert data["environment"]["torch"] == torch.__version__
    assert "swiglu-backward" in capsys.readouterr().out


def test_every_width_moves_about_the_same_bytes():
    rows = list(kernels.rows(Settings(CPU, ops=("add-rms-delayed",))))
    assert len(rows) == 12 and (16384, 4096) in [row.shape for row in rows]
    assert all(row.least_bytes == pytest.approx(7 * 16384 * 4096, rel=0.01) for row in rows)


@pytest.mark.parametrize("name", kernels.OPS)
def test_the_compiled_formula_does_the_work_of_our_op(name):
    op = kernels.NORM_OPS.get(name) or kernels.TILE_OPS[name][0]
    buffers = kernels.buffers_for(op, (32, 256), TINY)
    stats = kernel_ops._statistics(buffers.x, op.centered)
    expected = kernel_ops.formula(op, buffers, torch.ones(1), *stats)
    result = kernel_ops.ours(op, buffers)()
    if op.kind == "norm_backward":
        actual = [result.input, result.weight, result.bias]
    elif op.kind == "swiglu_backward":
        actual = [result.input.data, result.input.data_t, result.rebuilt.data_t]
    else:
        quantized = result[0] if op.kind == "add_norm" else result
        actual = [quantized.data, quantized.data_t]
    pairs = [(ours, theirs) for ours, theirs in zip(actual, expected, strict=False) if ours is not None]
    assert pairs
    for ours, theirs in pairs:
        assert ours.dtype == theirs.dtype and relative_error(ours, theirs) < 0.01


@pytest.mark.parametrize("case", ["llama8b-mlp", "llama8b-qkv", "gpt2m-mlp"])
def test_the_plain_block_is_the_same_function_as_ours(case):
    shape = modules.CASES[case][1]._replace(hidden=32, inner=64)
    ours, plain = (blocks.block(Entrant(library), shape, CPU).float() for library in (OURS, "torch"))
    with torch.no_grad():
        for source, target in zip(ours.parameters(), plain.parameters(), strict=True):
            target.copy_(source.normal_(std=0.2))
    x, residual = torch.randn(2, 8, 32)
    torch.testing.assert_close(plain(x, residual=residual), ours(x, residual=residual))


def test_norm_table(tmp_path):
    status, data = run_tiny(tmp_path, "norms")
    rows = rows_of(data, "norms")
    assert (status, errors_in(data), len(rows)) == (0, [], 8)
    assert all(set(row[OURS]["speedup"]) == {"torch"} for row in rows.values())


def test_module_table_has_every_recipe_and_a_profile(tmp_path):
    status, data = run_tiny(tmp_path, "modules", cases=("llama1b-mlp",))
    names = set(rows_of(data, "modules")["llama1b-mlp"])
    ours = {Entrant(OURS, recipe, variant=variant).name for recipe in RECIPES for variant in ("", blocks.SAVES_FP8)}
    assert (status, errors_in(data)) == (0, [])
    assert names == ours | {"torch", modules.GEMMS_ALONE.name}

    status, data = run_tiny(tmp_path, "modules", True, cases=("small-mlp", "gpt2m-mlp-graphed"), recipes=("delayed",))
    (profile,) = data["profiles"]
    assert (status, errors_in(data), profile["contender"]) == (0, [], "ours delayed")
    assert sum(kernel["launches"] for kernel in profile["kernels"] if kernel["kernel"] == "aten::mm") == 6


def test_the_layer_case_has_a_bf16_baseline(tmp_path):
    status, data = run_tiny(tmp_path, "modules", cases=("llama1b-layer",), recipes=("current",), shrink=64)
    assert (status, errors_in(data), set(rows_of(data, "modules")["llama1b-layer"])) == (0, [], {OURS, "ours current"})


def test_the_ragged_case_changes_its_token_count_on_every_step(tmp_path):
    counts = list(itertools.islice(modules.token_counts(8192), 200))
    assert sum(counts) == 200 * 8192 and len(set(counts)) > 150
    assert all(6144 <= count <= 10240 and count % 8 == 0 for count in counts)
    status, data = run_tiny(tmp_path, "modules", cases=("gpt2m-ragged",))
    rows = rows_of(data, "modules")
    assert (status, errors_in(data), list(rows)) == (0, [], ["gpt2m-ragged, fixed", "gpt2m-ragged"])
    assert all(set(row) == {"torch", "ours delayed", "ours current"} for row in rows.values())


@pytest.mark.parametrize("case", ["hf-llama", "train-step"])
def test_model_table(tmp_path, case):
    if case == "hf-llama":
        pytest.importorskip("transformers")
    status, data = run_tiny(tmp_path, "model", cases=(case,), shrink=64)
    assert (status, errors_in(data)) == (0, [])
    assert set(rows_of(data, "model")[case]) == {"torch", "ours delayed", "ours current"}


def test_jobs_table(tmp_path):
    pytest.importorskip("transformers")
    status, data = run_tiny(tmp_path, "jobs", recipes=("current",), cases=("llama1b-model", "vit-l-layers"))
    rows = rows_of(data, "jobs")
    assert (status, errors_in(data), set(rows["vit-l-layers"])) == (0, [], {"torch", "ours current"})
    llama = rows["llama1b-model"]
    assert {"ours current", "ours current fused head", "ours current FP8 head"} < set(llama)
    ours, plain = llama["ours current varying length"], llama["torch varying length"]
    assert ours["speedup"]["eager_bf16"] == plain["microseconds"] / ours["microseconds"]


def test_jobs_with_frozen_weights(tmp_path):
    pytest.importorskip("peft")
    status, data = run_tiny(tmp_path, "jobs", recipes=("current",), cases=("llama1b-lora", "llama1b-generate"))
    lora, generation = rows_of(data, "jobs").values()
    assert (status, errors_in(data)) == (0, [])
    assert set(generation) == {"torch", "ours current", "ours current cast each call", "ours current cached"}
    ours, plain = lora["ours current dropout"], lora["torch dropout"]
    assert ours["speedup"]["eager_bf16"] == plain["microseconds"] / ours["microseconds"]


@pytest.mark.parametrize("sizes", experts.CASES.values(), ids=experts.CASES)
def test_groups_vary_by_half_of_their_mean_in_whole_tiles(sizes):
    counts, mean = experts.group_sizes(sizes.rows, sizes.experts), sizes.rows // sizes.experts
    assert (len(counts), sum(counts)) == (sizes.experts, sizes.rows) and max(counts) >= 1.25 * mean
    assert all(mean / 2 <= count <= 1.5 * mean and count % 128 == 0 for count in counts)


def test_the_plain_experts_are_the_same_function_as_ours():
    ours, plain = (experts.mlp(library, experts.Sizes(64, 4, 32, 16), CPU).float() for library in (OURS, "torch"))
    plain.load_state_dict({"fc1": ours.fc1_weight.detach().normal_(std=0.2), "fc2": ours.fc2_weight})
    x, counts = torch.randn(64, 32), torch.tensor([8, 24, 16, 16])
    torch.testing.assert_close(plain(x, counts=counts), ours(x, counts=counts))


def test_the_sorted_experts_have_every_recipe(tmp_path):
    status, data = run_tiny(tmp_path, "experts", cases=("mixtral-experts",))
    assert (status, errors_in(data)) == (0, [])
    assert set(rows_of(data, "experts")["mixtral-experts"]) == {"torch", *(f"ours {recipe}" for recipe in RECIPES)}


def test_the_layers_of_experts_run_converted(tmp_path):
    pytest.importorskip("transformers", "5")
    status, data = run_tiny(tmp_path, "experts", cases=(moe_layers.NAME,), recipes=("current",))
    assert (status, errors_in(data)) == (0, [])
    assert set(rows_of(data, "experts")[moe_layers.NAME]) == {"torch", "ours current"}


def test_liger_counts_as_bf16():
    times = {Entrant("torch"): 80, Entrant("liger"): 60, Entrant(OURS, "current"): 20}
    report = Report(None, {}, [], bandwidth=1e6)
    report.start_table("experts")
    cells = [timing.Cell(entrant, [time]) for entrant, time in times.items()]
    report.add_row("experts", Row("case", (1,), list(times), None), cells)
    assert rows_of(report.data, "experts")["case"]["ours current"]["speedup"] == {"eager_bf16": 4, "best_bf16": 3}


def test_ratios_are_taken_within_a_recipe(tmp_path):
    times = {
        Entrant("torch"): 120,
        Entrant("torch", compiled=True): 90,
        Entrant(OURS, "delayed"): 30,
        Entrant("te", "delayed"): 60,
        Entrant(OURS, "current"): 10,
        Entrant("te", "current"): 80,
        Entrant("torchao", "current", True): 50,
    }
    cells = [timing.Cell(entrant, [time, 1, 1000], held_mib=time) for entrant, time in times.items()]
    report = Report(tmp_path / "out.json", {}, [], bandwidth=1e6)
    report.start_table("modules")
    report.add_row("modules", Row("case", (1,), list(times), None, least_bytes=15, in_mean=True), cells)
    data = json.loads((tmp_path / "out.json").read_text())
    delayed, current = (rows_of(data, "modules")["case"][f"ours {recipe}"] for recipe in ("delayed", "current"))
    assert delayed["speedup"] == {"te": 2, "eager_bf16": 4, "best_bf16": 3}
    assert current["speedup"] == {"te": 8, "torchao": 5, "eager_bf16": 12, "best_bf16": 9}
    assert (delayed["share_of_copy"], delayed["held_over_te"]) == pytest.approx((0.5, 0.5))
    assert data["tables"]["modules"]["against_te"]["geometric_mean"] == pytest.approx(4)


def fake_table(monkeypatch, *builders):
    entrants = [Entrant(OURS), Entrant("te")]
    rows = [Row(f"row{index}", (1,), entrants, build, round_seconds=0) for index, build in enumerate(builders)]
    monkeypatch.setitem(TABLES, "fake", Table(lambda settings: iter(rows), "", (OURS, "te")))


@pytest.mark.parametrize(("broken", "sound", "expected"), [(OURS, "te", 1), ("te", OURS, 0)])
def test_a_failure_stays_in_its_cell(tmp_path, monkeypatch, capsys, broken, sound, expected):
    fake_table(monkeypatch, lambda entrant: Work([lambda: 1 / (entrant.library != broken)]), lambda _: Work([int]))
    status, data = run_tiny(tmp_path, "fake")
    first, second = rows_of(data, "fake").values()
    assert status == expected and "ZeroDivisionError" in first[broken]["error"]
    assert first[sound]["microseconds"] > 0 and second[broken]["microseconds"] > 0
    assert f"{broken} failed: ZeroDivisionError" in capsys.readouterr().out


def test_an_interrupted_run_keeps_its_finished_rows(tmp_path, monkeypatch):
    def interrupt(_entrant):
        raise KeyboardInterrupt

    fake_table(monkeypatch, lambda _: Work([int]), interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_tiny(tmp_path, "fake")
    data = json.loads((tmp_path / "out.json").read_text())
    assert not data["complete"] and list(rows_of(data, "fake")) == ["row0"]


def test_rounds_take_the_contenders_in_turn():
    order = []
    entrants = [Entrant(OURS), Entrant("te")]
    row = Row("row", (1,), entrants, lambda entrant: Work([lambda: order.append(entrant.library)]), round_seconds=0)
    cells = timing.measure(row, Settings(CPU))
    rounds = [tuple(order[start:][:6]) for start in range(-30, 0, 6)]  # each settles once, and is timed twice
    assert set(rounds) == {(OURS,) * 3 + ("te",) * 3, ("te",) * 3 + (OURS,) * 3}
    assert all(cell.microseconds == statistics.median(cell.rounds) for cell in cells)


def test_a_missing_peer_is_left_out_with_a_note(tmp_path, monkeypatch):
    monkeypatch.setitem(peers._MODULES, "te", "no_such_module")
    status, data = run_tiny(tmp_path, "kernels", peers=("te",), ops=("rms-delayed",))
    assert status == 0 and list(rows_of(data, "kernels")["rms-delayed"]) == ["ours delayed"]
    assert data["notes"] == ["te is left out: ModuleNotFoundError: No module named 'no_such_module'"]


def test_warming_takes_the_compiled_contenders_first():
    settings = dataclasses.replace(TINY, peers=tuple(peers.PEERS), cases=("small-mlp",), recipes=("current",))
    names = [job[3].name for job in warm.jobs_for(settings, ["modules"])]
    assert names == ["torch compiled", "torchao current compiled", "ours current"]


@pytest.mark.parametrize(("gib", "left"), [(5, 2), (6, 1), (100, 0)])
def test_a_large_row_leaves_fewer_shares_of_memory_to_the_other_workers(gib, left):
    memory = warm._Memory(threading, 3)
    with memory.reserved(gib):
        assert sum(memory.free.acquire(False) for _ in range(4)) == left
    assert sum(memory.free.acquire(False) for _ in range(4)) == 3 - left


def test_warming_runs_in_worker_processes(capsys):
    with warm.warming(dataclasses.replace(TINY, ops=("rms-delayed", "swiglu")), ["kernels"], 1, 600):
        pass
    assert "2 ready, 0 failed, 0 unfinished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a GPU"),
        (["--tables", "norms", "--cases", "small-mlp"], "--tables leaves out"),
        (["--sequence-length", "3000"], "must divide 8192"),
        (["--json", "no/such/folder/out.json"], "cannot write"),
        (["--json", "."], "not a regular file"),
    ],
)
def test_usage_errors(monkeypatch, capsys, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_filters_that_leave_nothing_are_refused(tmp_path):
    with pytest.raises(bench.UsageError, match="no row of the kernels table"):
        run_tiny(tmp_path, "kernels", ops=("rms-mxfp8",), recipes=("delayed",))


def run_on_gpu(tmp_path, *arguments):
    installed = [peer for peer in ("te", "liger") if importlib.util.find_spec(peers.PEERS[peer].split(".")[0])]
    status = main(["bench", *arguments, "--rounds", "1", "--json", str(tmp_path / "out.json"), "--peers", *installed])
    data = json.loads((tmp_path / "out.json").read_text())
    assert (status, errors_in(data)) == (0, [])
    return data


@pytest.mark.gpu
def test_a_kernel_is_graphed_and_profiled(tmp_path):
    data = run_on_gpu(tmp_path, "--ops", "add-rms-delayed", "--widths", "4096", "--profile")
    assert rows_of(data, "kernels")["add-rms-delayed"]["ours delayed"]["share_of_copy"] > 0
    assert [kernel["launches"] for kernel in data["profiles"][0]["kernels"]] == [1]


@pytest.mark.gpu
def test_a_module_is_graphed_and_weighed(tmp_path):
    rows = rows_of(run_on_gpu(tmp_path, "--cases", "gpt2m-mlp", "gpt2m-mlp-graphed", "--recipes", "delayed"), "modules")
    assert rows["gpt2m-mlp-graphed"]["ours delayed"]["microseconds"] > 0
    norm_output, hidden = 8192 * 1024 * 2 / 2**20, 8192 * 4096 * 2 / 2**20
    assert rows["gpt2m-mlp"]["torch"]["held_mib"] == pytest.approx(norm_output + 2 * hidden, abs=1)
