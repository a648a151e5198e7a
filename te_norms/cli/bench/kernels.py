"""The kernel table: each fused op's share of copy bandwidth, by CUDA graph replay."""

from collections.abc import Iterator
from functools import partial

from te_norms.cli.bench import kernel_ops
from te_norms.cli.bench.kernel_ops import Buffers, Op
from te_norms.cli.bench.plan import OURS, Entrant, Row, Settings, Work, runnable

NORM_OPS = {
    "rms-delayed": Op("norm", 3, "delayed"),
    "ln-delayed": Op("norm", 3, "delayed", centered=True),
    "add-rms-delayed": Op("add_norm", 7, "delayed"),
    "rms-current": Op("norm", 5, "current"),
    "rms-blockwise": Op("norm", 3, "blockwise"),
    "rms-mxfp8": Op("norm", 3, "mxfp8"),
    "rms-rowwise": Op("norm", 3, "rowwise"),
    "ln-current": Op("norm", 5, "current", centered=True),
    "ln-blockwise": Op("norm", 3, "blockwise", centered=True),
    "ln-mxfp8": Op("norm", 3, "mxfp8", centered=True),
    "ln-rowwise": Op("norm", 3, "rowwise", centered=True),
    "rms-backward-add": Op("norm_backward", 8),
    "ln-backward-add": Op("norm_backward", 8, centered=True),
}
TILE_OPS = {
    "cast-transpose": (Op("cast", 4, "delayed"), 16384, 4096),
    "swiglu": (Op("swiglu", 5, "delayed"), 8192, 14336),
    # Writes the gradient in both directions, and the forward's result transposed.
    "swiglu-backward": (Op("swiglu_backward", 11, "delayed"), 8192, 14336),
}
OPS = (*NORM_OPS, *TILE_OPS)
_ELEMENTS = 16384 * 4096
_BUILDERS = {
    OURS: kernel_ops.ours,
    "te": kernel_ops.transformer_engine,
    "liger": kernel_ops.liger,
    "torch": kernel_ops.torch_compile,
}


def buffers_for(op: Op, shape: tuple[int, int], settings: Settings) -> Buffers:
    count, width = shape
    x = settings.random(count, 2 * width if op.kind.startswith("swiglu") else width)
    other = settings.random(*shape) if op.kind in ("add_norm", "norm_backward") else None
    dy = settings.random(*shape) if op.kind.endswith("backward") else None
    return Buffers(x, other, dy, settings.random(width), settings.random(width))


def _build(op: Op, shape: tuple[int, int], settings: Settings, entrant: Entrant) -> Work:
    return Work([_BUILDERS[entrant.library](op, buffers_for(op, shape, settings)) for _ in range(settings.buffer_sets)])


def _row(name: str, op: Op, count: int, width: int, settings: Settings) -> Row:
    shape, detailed = (settings.size(count), settings.size(width)), name in TILE_OPS or width in settings.detail_widths
    entrants = [Entrant(library, op.recipe) for library in (OURS, "te", "liger")]
    entrants += [Entrant("torch", op.recipe, compiled=True)] if detailed else []
    return Row(
        name,
        shape,
        runnable(settings, entrants),
        partial(_build, op, shape, settings),
        graphed=True,
        round_seconds=0.005,
        least_bytes=op.element_bytes * shape[0] * shape[1],
        in_mean=name in NORM_OPS,
        profiled=detailed,
    )


def rows(settings: Settings) -> Iterator[Row]:
    shapes = [(max(round(_ELEMENTS / width / 128), 1) * 128, width) for width in settings.widths]
    for name in settings.ops or OPS:
        cases = [TILE_OPS[name]] if name in TILE_OPS else [(NORM_OPS[name], *shape) for shape in shapes]
        for op, count, width in cases:
            if op.recipe in (None, *settings.recipes_or()):
                yield _row(name, op, count, width, settings)
