"""Sorts rows into groups: from their counts, or from the experts that each token has chosen."""

import torch
from torch import Tensor

from te_norms.quantization.groups import Groups, table_shapes, tables_for
from te_norms.runtime.checks import check_on_device
from te_norms.runtime.device import capabilities, holds_data
from te_norms.runtime.ops import lazy_module, replayable_op
from te_norms.runtime.steps import empty, run_in_torch

_kernels = lazy_module("te_norms.routing.sorting_kernels")
_BAD_COUNTS = "te_norms: the groups' counts are negative, or do not add up to the number of rows"
_BAD_INDEX = "te_norms: an expert's index is negative, or above the number of experts, which marks a skipped choice"


def _allocate(rows: int, groups: int, device: torch.device) -> Groups:
    return Groups(*[empty(shape, torch.int32, device) for shape in table_shapes(rows, groups)])


def _checked_tables(counts: Tensor, groups: int, rows: int, message: str) -> Groups:
    """Any count after those of the groups is of rows that are in none. Bad counts leave every group empty."""
    if capabilities(counts.device).kernels and rows > 0:
        tables, valid = _allocate(rows, groups, counts.device), empty((), torch.bool, counts.device)
        _kernels().write_tables(counts, rows, tables, valid)
    else:
        valid = ((counts >= 0) & (counts <= rows)).all() & (counts.sum() == rows)
        tables = tables_for(counts[:groups] * valid, rows)
    run_in_torch(check_on_device, valid, message)
    return tables


@replayable_op
def groups_from_counts(counts: Tensor, rows: int) -> Groups:
    """Of rows that are sorted already."""
    if not holds_data(counts):
        return _allocate(rows, counts.shape[0], counts.device)
    return _checked_tables(counts, counts.shape[0], rows, _BAD_COUNTS)


def _sort_in_torch(index: Tensor, experts: int) -> Groups:
    chosen, slots = index.flatten().sort(stable=True)
    counts = torch.searchsorted(chosen, torch.arange(experts + 2, device=index.device)).diff()
    places = torch.empty_like(slots).scatter_(0, slots, torch.arange(len(slots), device=index.device))
    places = torch.where(index < experts, places.view(index.shape), -1).int().contiguous()
    return _checked_tables(counts, experts, len(slots), _BAD_INDEX)._replace(slots=slots.int(), places=places)


@replayable_op
def groups_from_choices(index: Tensor, experts: int) -> Groups:
    """`index` is (tokens, k). An expert's rows keep the order of their tokens, and the index `experts` gets none."""
    rows, device = index.numel(), index.device
    if holds_data(index) and not (capabilities(device).kernels and rows > 0):
        return _sort_in_torch(index, experts)
    slots, places = empty((rows,), torch.int32, device), empty(index.shape, torch.int32, device)
    if not holds_data(index):
        return _allocate(rows, experts, device)._replace(slots=slots, places=places)
    tables = _checked_tables(_kernels().count_choices(index, experts), experts, rows, _BAD_INDEX)
    groups = tables._replace(slots=slots, places=places)
    _kernels().place_choices(index, groups)
    return groups
