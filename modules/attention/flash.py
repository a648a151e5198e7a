"""Windows, and padded or packed sequences, through the FlashAttention that torch ships."""

import torch
from torch import Tensor

from te_norms.modules.attention.masks import UNLIMITED
from te_norms.modules.attention.problem import Problem
from te_norms.modules.attention.sequences import Sequences
from te_norms.runtime import internals
from te_norms.runtime.device import capturing
from te_norms.runtime.options import at_trace_time
from te_norms.runtime.shapes import ceil_div


@at_trace_time
def _widest_head(device: torch.device) -> int:
    backends = torch.backends.cuda
    if torch.version.hip or not (internals.HAS_FLASH and backends.is_flash_attention_available()):
        return 0
    capability = torch.cuda.get_device_capability(device)
    if capability < (8, 0) or not backends.flash_sdp_enabled():
        return 0
    return 256 if capability in ((8, 0), (9, 0)) else 192  # the others lack the shared memory for its backward


def can_run(problem: Problem, query: Tensor, value: Tensor) -> bool:
    """For a problem that changes no scores."""
    band, width = problem.band, query.shape[-1]
    if not query.is_cuda or query.dtype == torch.float32 or problem.dropout == 1:
        return False
    fits = width == value.shape[-1] and width % 8 == 0 and width <= _widest_head(query.device)
    return fits and (problem.same_sequences or not band.needs_equal_lengths)


def _flash(problem: Problem, tensors: list[Tensor], totals: list[Tensor | None], longest: list[int]) -> Tensor:
    left, right = (None if side == UNLIMITED else side for side in problem.band[:2])
    options = problem.dropout, right == 0, False
    return internals.flash_attention(
        *tensors, *totals, *longest, *options, scale=problem.scale, window_size_left=left, window_size_right=right
    )[0]


def _longest(sequences: Sequences, tokens: Tensor) -> int:
    """At least 2, since the kernel takes a bound of 1 to mean that every sequence has exactly one query."""
    if sequences.longest is not None:
        return max(sequences.longest, 2)
    if torch.compiler.is_compiling() or capturing(tokens.device):
        return max(len(tokens), 2)
    return max(int(sequences.totals.diff().max()), 2)


def _packed_places(sequences: Sequences) -> Tensor | None:
    """Where each token goes if the sequences close ranks, and the padding follows them."""
    if sequences.valid is None:
        return None
    valid = sequences.valid.flatten()
    before = valid.cumsum(0)
    return torch.where(valid, before - 1, sequences.totals[-1] + torch.arange(len(valid), device=valid.device) - before)


def _closed_up(tokens: Tensor, places: Tensor | None) -> Tensor:
    tokens = tokens.flatten(0, 1)
    return tokens if places is None else tokens.new_empty(tokens.shape).index_copy_(0, places, tokens)


def _leftover_ends(totals: Tensor, count: int, longest: int) -> Tensor:
    steps = torch.arange(1, ceil_div(count, longest) + 1, device=totals.device)
    return (totals[-1] + steps * longest).clamp_max(count)


def attend(problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    queries, keys = problem.queries, problem.keys
    if queries is None or keys is None:
        return _flash(problem, [query, key, value], [None, None], [query.shape[1], key.shape[1]])
    places = _packed_places(queries)
    key_places = places if keys is queries else _packed_places(keys)
    tensors = [_closed_up(query, places), _closed_up(key, key_places), _closed_up(value, key_places)]
    longest = [_longest(queries, tensors[0])]
    longest.append(longest[0] if keys is queries else _longest(keys, tensors[1]))

    # The kernel writes nothing outside a sequence. So the leftover queries form sequences with no keys, and the
    # leftover keys sequences with no queries: their results and gradients are then zeros.
    query_ends = _leftover_ends(queries.totals, len(tensors[0]), longest[0])
    key_ends = query_ends if keys is queries else _leftover_ends(keys.totals, len(tensors[1]), longest[1])
    query_totals = torch.cat((queries.totals, query_ends, query_ends[-1:].expand(len(key_ends))))
    key_totals = torch.cat((keys.totals, keys.totals[-1:].expand(len(query_ends)), key_ends))
    out = _flash(problem, tensors, [query_totals.int(), key_totals.int()], longest)
    return (out if places is None else out.index_select(0, places)).view(query.shape)
