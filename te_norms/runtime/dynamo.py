"""Imported while Dynamo traces, to tell it about the graph entries."""

import torch

from te_norms.runtime.ops import GRAPH_ENTRIES

torch.compiler.allow_in_graph(GRAPH_ENTRIES)
