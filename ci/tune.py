"""Measures launch shapes on this GPU and prints the tables of `te_norms/runtime/tuned.py`.

    python ci/tune.py --jobs 15 --out tuned.py --log timings.json [--only REGEX]

Worker processes compile every candidate; then one process at a time replays its own from CUDA graphs.
GEMMs run in between, since in a training step the power limit takes about a quarter off the clock.
"""

import argparse
import functools
import json
import multiprocessing
import pprint
import re
import statistics
from pathlib import Path

import torch

from te_norms.activations.dispatch import (
    activation_backward,
    activation_forward,
    grouped_activation_backward,
    grouped_activation_forward,
)
from te_norms.activations.types import ACTIVATIONS
from te_norms.norms.dispatch import norm_backward, norm_forward, norm_rebuild
from te_norms.norms.types import GradientDtypes, NormOptions
from te_norms.quantization.cast import cast, cast_groups, cast_stack
from te_norms.quantization.formats import E4M3
from te_norms.quantization.outputs import Request
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, MX_BLOCK, ROW, Spec
from te_norms.routing.sorting import groups_from_choices
from te_norms.runtime import tuned
from te_norms.runtime.shapes import ceil_div, next_power_of_2
from te_norms.runtime.tuning import MAX_HELD_WIDTHS, RowTile, Tile, forcing, row_tile_for, tile_for

BF16 = torch.bfloat16
_ROUNDS, _SETTLING_GEMMS, _GEMMS_BETWEEN = 7, 200, 3
_NOISE = 0.02
ELEMENTS = 16384 * 4096
WIDTHS = (128, 768, 1024, 2048, 2880, 3584, 4096, 5120, 7168, 8192, 12288, 16384)
SPECS = {
    "": Spec(E4M3),
    "lines": Spec(E4M3, ROW),
    "128": Spec(E4M3, BLOCK_1D, "pow2"),
    "32": Spec(E4M3, MX_BLOCK, "ceil"),
}
ROW_KINDS = {
    "norm_forward": ("rows", "rows_128", "rows_32", "rows_lines", "measure", "plain"),
    "layer_norm_forward": ("rows",),
    "add_norm_forward": ("rows",),
    "norm_backward": ("plain",),
    "layer_norm_backward": ("plain",),
}
_FORWARD = ("rows", "measure", "rows_lines", "rows_128")
_BOTH = ("both", "measure", "measure_lines", "both_lines", "both_128")
_STRIPS = (
    (32, 4, None),
    (32, 4, 128),
    (32, 4, 96),
    (32, 8, None),
    (32, 8, 64),
    (16, 2, 128),
    (16, 4, None),
    (16, 4, 64),
)
TILE_KINDS = {
    "cast": (*_BOTH, "squares"),
    "norm_rebuild": ("rows", "both", "columns", "columns_lines", "columns_128"),
    "gated": (*_FORWARD, "both", "both_128"),
    "activation": _FORWARD,
    "gated_backward": _BOTH,
    "activation_backward": _BOTH,
    "grouped_cast": ("both", "both_128"),
    "grouped_gated": ("rows", "rows_128"),
    "grouped_gated_backward": ("both", "both_128"),
    "phased_cast": ("both", "both_lines"),
    "phased_grouped_cast": ("both", "both_lines"),
    "phased_grouped_gated": ("rows",),
    "phased_grouped_gated_backward": ("both", "both_lines"),
}


def row_candidates(family, width):
    backward = family.endswith("backward")
    for threads_per_row in (16, 32, 64, 128, 256, 512, 1024):
        for run in (8, 16):  # consecutive elements of a thread
            chunk = threads_per_row * run
            chunks = ceil_div(width, chunk)
            if chunk > next_power_of_2(width) or chunks > 8 or chunks * chunk > (4 / 3 if backward else 1.25) * width:
                continue
            if run == 16 and (backward or chunks > 4):
                continue
            warps = max(threads_per_row // 32, 4)
            if not backward and threads_per_row in (32, 64) and chunks * run >= 24:
                yield RowTile(1, chunk, threads_per_row // 32)
            for repeat in (1, 2, 4):
                per_thread = chunks * run * repeat
                rows = warps * 32 // threads_per_row * repeat
                if backward and 8 <= per_thread <= 32 and (repeat == 1 or per_thread == 16):
                    for stages in (2, 3) if width > 8192 else (3,):
                        for programs in (1, 2, 3, 4):
                            if programs * warps <= 32:
                                yield RowTile(rows, chunk, warps, stages, programs)
                elif not backward and 24 <= per_thread <= 64 and (repeat == 1 or per_thread == 32):
                    yield RowTile(rows, chunk, warps)


def tile_candidates(family, kind):
    if kind in ("both_128", "squares"):
        shapes = [(128, 128, 8), (128, 128, 16)]
    elif kind == "columns_128":
        shapes = [(128, 16, 1), (128, 16, 2), (128, 32, 2), (128, 32, 4), (128, 64, 4), (128, 64, 8)]
    elif kind.startswith(("both", "columns")) or kind == "measure_lines":
        shapes = [(32, 32, 1), (64, 32, 2), (32, 64, 2), (32, 64, 4), (64, 64, 4), (32, 128, 4), (64, 128, 4)]
        shapes += [(128, 32, 4), (128, 64, 8), (64, 128, 8)] * family.startswith(("grouped", "phased"))
    else:
        tiles = [Tile(16, 128, 4), Tile(32, 128, 4), Tile(64, 128, 8)]  # a wider tile would idle on narrow rows
        return tiles + [Tile(64, 128, 4), Tile(32, 128, 2), Tile(128, 128, 8)] * ("grouped" in family)
    tiles = []
    if kind == "both_128" and family.endswith("backward"):
        tiles = [Tile(128, 128, warps, strip, cap) for strip, warps, cap in _STRIPS]
    if kind == "measure_lines" and family in ("activation_backward", "gated_backward"):
        tiles = [Tile(rows, 128, 1, strip) for rows in (32, 64) for strip in (2, 4, 8)]
    for rows, cols, warps in shapes:
        caps = {16: (None, 72), 32: (None, 64, 128), 64: (None, 128)}[rows * cols // (32 * warps)]
        tiles += [Tile(rows, cols, warps, 0, cap) for cap in caps]
    return tiles


@functools.lru_cache(maxsize=1)
def _buffers():
    return torch.randn(3, 3 * ELEMENTS, dtype=BF16, device="cuda"), torch.ones(ELEMENTS // 128, device="cuda")


def expert_workload(family, request, state):
    """Rows that are gathered from tokens of width 2048, for 64 experts of width 768."""
    (pool, ones), tokens, act = _buffers(), 8192, ACTIVATIONS["swiglu"]
    factors, index = torch.randn(tokens, 64, device="cuda", generator=torch.Generator("cuda").manual_seed(0)).topk(8)
    groups, rows = groups_from_choices(index, 64), index.numel()
    request = request if request.spec is None else request._replace(pad=128)

    def run(index):
        wide = pool[index, : rows * 2048].view(rows, 2048)
        dy, hidden = pool[index, : rows * 768].view(rows, 768), pool[index, rows * 768 : rows * 2304].view(rows, 1536)
        if family == "cast":
            return cast_stack(request, (wide,), 32, None)
        if family == "grouped_cast":
            return cast_groups(request, groups, wide[:tokens], *state)
        if family == "grouped_gated":
            return grouped_activation_forward(act, request, groups, hidden, factors, *state)
        side, kept = request._replace(rowwise=False), ones[:64] if request.spec == SPECS[""] else None
        return grouped_activation_backward(act, request, side, True, groups, dy, hidden, factors, kept, *state)

    return run


def workload(family, kind, width):
    """A function of the buffer set's index that runs the pass `kind`, among any others that its request needs."""
    direction, _, block = kind.partition("_")
    if direction == "measure":
        direction = "both" if family == "cast" or family.endswith("backward") else "rows"
    spec = Spec(E4M3, BLOCK_2D, "pow2") if kind == "squares" else SPECS[block]
    usage = direction != "columns", direction != "rows"
    pool, ones = _buffers()
    delayed = spec == SPECS[""] and kind != "measure" and not family.startswith("phased")
    request = Request(BF16, True) if kind == "plain" else Request(BF16, False, spec, *usage, 16)
    state = (ones[:1], ones[4:5].clone()) if delayed and kind != "plain" else (None, None)
    rows = ELEMENTS // width // 128 * 128
    options = NormOptions(family.startswith("layer"), 1e-5)
    weight, stats = pool[0, :width], ones[:rows]
    bias, mean = (weight, stats) if options.centered else (None, None)
    act = ACTIVATIONS["swiglu" if family.startswith("gated") else "gelu"]

    if family.startswith(("grouped", "phased")):
        return expert_workload(family.removeprefix("phased_"), request, state)

    def run(index):
        x, other, third = pool[index, : 3 * rows * width].view(3, rows, width)
        hidden = pool[index, rows * width : 3 * rows * width].view(rows, 2 * width) if act.gated else other
        if family == "cast":
            return cast(request, x, *state)
        if family == "norm_rebuild":
            return norm_rebuild(options, request, x, None, stats, weight, None, state[0])
        if family in ("gated", "activation"):
            return activation_forward(act, request, hidden, None, None, *state)
        if family in ("gated_backward", "activation_backward"):
            main = request._replace(sum_dtype=None if act.gated else BF16)
            side = request._replace(rowwise=False)
            return activation_backward(
                act, main, side, x, hidden, None, None, ones[:1] if spec == SPECS[""] else None, *state
            )
        if family.endswith("backward"):
            dtypes = GradientDtypes(BF16, None, BF16, BF16 if options.centered else None)
            return norm_backward(options, dtypes, other, x, mean, stats, weight, third)
        residual = other if family.startswith("add") else None
        return norm_forward(options, request, None if residual is None else BF16, x, residual, weight, bias, *state)

    return run


@functools.cache
def _gemm():
    a, one = torch.randn(8192, 8192, device="cuda").mul(32).to(E4M3), torch.ones((), device="cuda")
    return functools.partial(torch._scaled_mm, a, a.T, one, one, out_dtype=BF16)


def microseconds(graphs):
    """For one call in each graph. The GPU is never idle, or its clock would rise."""
    events = [[(torch.cuda.Event(True), torch.cuda.Event(True)) for _ in range(_ROUNDS)] for _ in graphs]
    for _ in range(_SETTLING_GEMMS):
        _gemm()()
    for turn in range(_ROUNDS):
        for graph, pairs in zip(graphs, events, strict=True):
            for _ in range(_GEMMS_BETWEEN):
                _gemm()()
            pairs[turn][0].record()
            graph.replay()
            pairs[turn][1].record()
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in pairs) * 1000 / 3 for pairs in events]


def capture(run, pool):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool)
    for index in range(3):
        run(index)
    graph.capture_end()
    return graph


def work(queue, results, barrier, lock):
    graphs, pool = [], torch.cuda.graph_pool_handle()
    with torch.cuda.stream(torch.cuda.Stream()):
        for family, kind, width, tiles in iter(queue.get, None):
            for tile in tiles:
                with forcing({(family, kind): tile}):
                    run = workload(family, kind, width)
                    try:
                        run(0)
                    except Exception as error:  # too much shared memory, say; the others wait for this worker
                        print(f"skipped {family}/{kind}/{width} {tile}: {str(error)[-200:]}", flush=True)
                        continue
                    graphs.append(((family, kind, width, tuple(tile)), capture(run, pool), run))
        _gemm()()
        torch.cuda.synchronize()
        barrier.wait()
        with lock:
            times = microseconds([graph for _, graph, _ in graphs])
        results.put([(*job, time) for (job, _, _), time in zip(graphs, times, strict=True)])


def jobs_for(only):
    jobs = [(f, k, w, list(row_candidates(f, w))) for f, kinds in ROW_KINDS.items() for k in kinds for w in WIDTHS]
    jobs = [job for job in jobs if job[2] <= MAX_HELD_WIDTHS.get(job[0], job[2])]
    jobs += [(f, k, 4096, tile_candidates(f, k)) for f, kinds in TILE_KINDS.items() for k in kinds]
    jobs = [job for job in jobs if re.search(only, f"{job[0]}/{job[1]}/{job[2]}")]
    # Candidates that differ only in their grid share a binary, so they go to one worker.
    groups = {}
    for family, kind, width, tiles in jobs:
        for tile in tiles:
            groups.setdefault((family, kind, width, tile[:4] if family in ROW_KINDS else tile), []).append(tile)
    return [(*key[:3], tiles) for key, tiles in groups.items()]


def _cost(timing):
    """The shape in use stays unless another beats it by more than the noise."""
    family, kind, width, tile, time = timing
    in_use = row_tile_for(family, kind, width) if family in ROW_KINDS else tile_for(family, kind)
    return time * (1 - _NOISE * (tile == in_use))


def tables(timings):
    tiles = {family: dict(kinds) for family, kinds in tuned.TILES.items()}
    row_tiles = {
        family: {kind: dict(widths) for kind, widths in kinds.items()} for family, kinds in tuned.ROW_TILES.items()
    }
    for family, kind, width, tile, _ in sorted(timings, key=_cost, reverse=True):
        if family in ROW_KINDS:
            entry = tuple(tile) if family.endswith("backward") else tuple(tile[:3])
            row_tiles.setdefault(family, {}).setdefault(kind, {})[width] = entry
        else:
            tiles.setdefault(family, {})[kind] = tuple(tile[: max(i + 1 for i, field in enumerate(tile) if field)])
    text = Path(tuned.__file__).read_text()
    for name, table in (("TILES", tiles), ("ROW_TILES", row_tiles)):
        value = pprint.pformat(table, width=116, compact=True)
        text = re.sub(rf"^({name}: [^=]+= ).*?(?=\n\n|\n\Z)", lambda m, v=value: m[1] + v, text, flags=re.S | re.M)
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=8)
    parser.add_argument("--only", default="", help="a regular expression for family/kind/width")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--log", type=Path, help="saves every timing as JSON")
    arguments = parser.parse_args()

    context = multiprocessing.get_context("fork")
    queue, results = context.Queue(), context.Queue()
    shared = (queue, results, context.Barrier(arguments.jobs), context.Lock())
    for job in jobs_for(arguments.only) + [None] * arguments.jobs:
        queue.put(job)
    for _ in range(arguments.jobs):
        context.Process(target=work, args=shared, daemon=True).start()
    timings = [timing for _ in range(arguments.jobs) for timing in results.get()]
    if arguments.log:
        arguments.log.write_text(json.dumps(timings))
    arguments.out.write_text(tables(timings))


if __name__ == "__main__":
    main()
