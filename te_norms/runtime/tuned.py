"""Launch shapes measured on an H100. `ci/tune.py` writes this file."""

from typing import Any

# family -> kind of pass -> (rows, cols, warps[, split])
TILES: dict[str, dict[str, tuple[Any, ...]]] = {
    "cast": {
        "plain": (32, 128, 4),
        "measure": (32, 256, 4),
        "measure_lines": (64, 128, 4),
        "rows": (32, 128, 4),
        "columns": (64, 64, 4),
        "both": (64, 64, 4),
        "rows_lines": (32, 128, 4),
        "columns_lines": (64, 64, 4),
        "both_lines": (64, 64, 4),
        "rows_32": (32, 128, 4),
        "columns_32": (64, 64, 4),
        "both_32": (64, 64, 4),
        "rows_128": (32, 128, 4),
        "columns_128": (128, 32, 4),
        "both_128": (128, 128, 8),
        "squares": (128, 128, 8),
    },
    "activation_backward": {"both_128": (128, 128, 16, True), "squares": (128, 128, 16)},
}

# family -> kind of pass -> width -> (rows, chunk, warps[, stages, programs_per_sm])
ROW_TILES: dict[str, dict[str, dict[int, tuple[int, ...]]]] = {
    "norm_forward": {
        "plain": {
            128: (32, 128, 4),
            768: (4, 256, 4),
            1024: (4, 256, 4),
            2048: (1, 1024, 4),
            8192: (1, 1024, 4),
            16384: (1, 4096, 16),
        },
    },
    "norm_backward": {
        "plain": {
            128: (32, 128, 4, 3, 4),
            1024: (4, 256, 4, 3, 2),
            4096: (1, 1024, 4, 3, 2),
            8192: (1, 2048, 8, 3, 1),
            16384: (1, 4096, 16, 1, 1),
        },
    },
}
