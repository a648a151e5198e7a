"""What the probes learn about a layer, as plain data. A `Path` leads down from the module that the plan describes."""

from typing import Any, NamedTuple

from te_norms.modules.conversion.families import Flags, Path
from te_norms.rope.types import Heads

# The names that transformers gives to arguments of attention.
MASK, TABLES = "attention_mask", "position_embeddings"
CACHE_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past")


class Dropout(NamedTuple):
    """`F.dropout`, while the module is training."""

    p: float


class Scale(NamedTuple):
    factor: float


class Child(NamedTuple):
    """A call of a module with one tensor: a dropout, a norm, a layer scale."""

    path: Path


Step = Dropout | Scale | Child


class Mlp(NamedTuple):
    """after(output(activation(*inputs(x))))"""

    inputs: tuple[Path, ...]  # (gate, up), or one linear layer: if `gated`, its result is gate and up side by side
    gated: bool
    function: str | None  # te_norms' name for the activation, without the gate; None if there is no kernel
    activation: Path | None  # the module that computes it; None if the forward calls torch's function
    activation_class: type | None
    output: Path
    after: tuple[Step, ...]
    flags: Flags = ()


class Readers(NamedTuple):
    """The linear layers that a module gives its input to."""

    paths: tuple[Path, ...] = ()
    exclusive: bool = False  # nothing else reads the input's values, so it may be FP8 alone
    owner: type | None = None  # the module's unconverted class, for which that holds


class Attention(NamedTuple):
    """output(backend(rope(norms(projections(x))))), with a cache before the backend."""

    projections: tuple[Path, ...]  # q, k and v, or one for all
    norms: tuple[Path, ...]  # q's and k's, or none
    output: Path
    heads: Heads  # for tables of a whole head's width, and without the norm's own options
    takes_narrower_tables: bool
    names: tuple[str, ...]  # its arguments after the input
    takes_others: bool
    cache: str | None  # the argument, if it updates that as we would
    passed: tuple[tuple[str, bool | None], ...]  # whether an argument goes to the backend; None if it must be unset
    passes_others: bool
    options: tuple[tuple[tuple[str, Any], ...], ...]  # its own keywords for the backend: in evaluation, in training
    eager: Any
    backends: Any
    owner: type
    flags: Flags


class Branch(NamedTuple):
    """after(body(norm(stream))), which is added to the stream."""

    norm: Path | None
    body: Path | None  # None for an MLP that is no single module
    unpacks: bool  # the body returns a tuple, whose first item counts
    after: tuple[Step, ...]
    mlp: Mlp | None = None  # if there is no `body`. A body that is an MLP has its plan as `ConvertedMLP._plan`
    readers: Readers = Readers()  # with paths from the body, or from the layer if there is none
    inside: Attention | None = None  # of a body that is attention, if a block can stand for its first half


class Contract(NamedTuple):
    """What a layer takes and returns, and what it passes on to attention."""

    names: tuple[str, ...]  # its arguments; the first is the stream
    defaults: dict[str, Any]
    takes_others: bool  # it has `**kwargs`
    stream_keyword: str | None  # how attention gets its input; None for the first position
    positional: tuple[str, ...]  # the arguments that follow that
    keywords: tuple[tuple[str, str], ...]  # attention's keyword, and the layer's argument
    passes_others: bool
    stock_arguments: tuple[str, ...]  # a call that sets one of these runs the layer's own forward
    returns_tuple: bool  # of the output and, if `WEIGHTS_FLAG` asks, attention's weights


WEIGHTS_FLAG = "output_attentions"


class LayerPlan(NamedTuple):
    """h = x + attention(x), then h + mlp(h). A parallel layer adds up x, attention(x) and mlp(x) instead."""

    attention: Branch
    mlp: Branch
    parallel: tuple[int, ...] | None  # the order in which those three are added
    shares_norm: bool  # in a parallel layer: the MLP reads the result of attention's norm
    inlined: tuple[tuple[Path, type], ...]  # children whose forwards `mlp.mlp` stands for, with their classes
    contract: Contract
    flags: Flags
