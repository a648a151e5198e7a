"""A layer's halves as native blocks: norm, one GEMM for q, k and v, QK-norm and RoPE; and the norm with the whole MLP.

A block goes around the modules that it stands for. So each function returns `None`, having changed nothing, unless all
of them run plainly; the layer then calls them one by one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_norms.activations.types import ACTIVATIONS
from te_norms.modules.attention import buckets
from te_norms.modules.base import compute_dtype, is_under_autocast
from te_norms.modules.block.adapter import Adapter
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.plan import Structure
from te_norms.modules.block.tensors import Inputs, Results
from te_norms.modules.conversion.adapted import ConvertedLora
from te_norms.modules.conversion.fallback import flags_hold, is_ordinary, value_at
from te_norms.modules.conversion.families import GATED, Path
from te_norms.modules.conversion.leaves import ConvertedLinear, ConvertedNorm
from te_norms.modules.conversion.ownership import runs_plainly
from te_norms.modules.conversion.plans import MASK, TABLES, Attention, Branch, Mlp
from te_norms.modules.conversion.steps import applied
from te_norms.modules.conversion.swap import original_class
from te_norms.modules.lora.reading import active_adapters
from te_norms.norms.types import NormOptions
from te_norms.quantization.weight import FP8Weight
from te_norms.rope.types import Heads, HeadTensors
from te_norms.runtime.internals import dispatch_mode_count, run_forward_hooks

_POSITIONS = ("position_ids", "cache_position")  # they follow the length, but SDPA does not read them


class Lead(NamedTuple):
    """What comes before a branch's first GEMM: `norm(stream + addend)`."""

    norm: Any
    stream: Tensor
    addend: Tensor | None


class Joined(NamedTuple):
    """Linear layers that run as one, with the adapters of the wrappers around them."""

    linears: tuple[ConvertedLinear, ...]
    layers: tuple[Layer, ...]
    adapters: tuple[Adapter, ...]

    def as_one(self) -> Layer:
        layer = self.layers[0]
        if self.layers[1:]:
            bias = None if layer.bias is None else torch.cat([each.bias for each in self.layers])
            layer = Layer.joined(tuple([each.weight for each in self.layers]), bias)
        return layer.with_adapters(self.adapters)


def _continues(layer: Layer, first: Layer) -> bool:
    """Whether its weight can follow that of `first`, in one GEMM."""
    alike = isinstance(layer.weight, FP8Weight) == isinstance(first.weight, FP8Weight)
    return alike and (layer.bias is None) == (first.bias is None) and layer.weight.device == first.weight.device


def _plain_linears(parent: nn.Module, paths: Sequence[Path]) -> Joined | None:
    """If they can be one layer."""
    linears: list[ConvertedLinear] = []
    layers: list[Layer] = []
    adapters: tuple[Adapter, ...] = ()
    for path in paths:
        child = value_at(parent, path)
        linear: Any = child.plain_base() if isinstance(child, ConvertedLora) and runs_plainly(child) else child
        layer = linear._plain_layer() if isinstance(linear, ConvertedLinear) else None
        if layer is None or (layers and not (linear._runs_like(linears[0]) and _continues(layer, layers[0]))):
            return None
        if linear is not child:
            first_row = sum([each.weight.shape[0] for each in layers])
            own = active_adapters(child, layer.weight.shape[0], layer.weight.dtype, first_row)
            if own is None:
                return None
            adapters += own
        linears.append(linear)
        layers.append(layer)
    return Joined(tuple(linears), tuple(layers), adapters)


def _is_plain_norm(norm: Any, width: int) -> bool:
    if not (isinstance(norm, ConvertedNorm) and runs_plainly(norm) and norm.can_fuse()):
        return False
    if norm._from_torch and tuple(norm.normalized_shape) != (width,):  # type: ignore[arg-type]
        return False
    weight = norm._tensors()[0]
    return weight is None or weight.shape == (width,)


def _can_lead(lead: Lead) -> bool:
    norm, stream, addend = lead
    if not (is_ordinary(stream) and is_ordinary(addend) and stream.dim() > 1):
        return False
    if addend is not None and (addend.shape != stream.shape or addend.dtype != stream.dtype):
        return addend.shape == stream.shape and is_under_autocast(stream) and _can_lead(Lead(norm, stream, None))
    return norm is None or _is_plain_norm(norm, stream.shape[-1])


def _run(
    lead: Lead, gemms: tuple[Joined, ...], activation: Any, heads: Heads | None, tensors: HeadTensors | None
) -> tuple[Results, Tensor]:
    """The block's results, and the stream."""
    (norm, stream, addend), owners, options = lead, tuple([joined.linears for joined in gemms]), None
    layers = tuple([joined.as_one() for joined in gemms])
    if norm is None:
        stream = stream if addend is None else stream + addend
        inputs = Inputs(stream, layers, heads=tensors)
    else:
        style, dtype = norm._style, stream.dtype if addend is None or addend.dtype == stream.dtype else torch.float32
        rounding = torch.float32 if style.casting_mode == "fp32" else dtype
        options = NormOptions(style.centered, float(norm._eps()), style.weight_offset, style.casting_mode, rounding)
        weight, bias = norm._tensors()
        inputs = Inputs(stream, layers, addend, weight, bias, None, tensors)
    structure = Structure(options, activation)
    results = owners[0][0]._run(inputs, return_input=norm is not None, structure=structure, heads=heads, owners=owners)
    return results, stream if results.stream is None else results.stream


def mlp_block(parent: nn.Module, plan: Mlp, lead: Lead) -> tuple[Tensor, Tensor] | None:
    """The MLP's output, and the stream."""
    module = None if plan.activation is None else value_at(parent, plan.activation)
    if plan.function is None or not (
        module is None or (type(module) is plan.activation_class and runs_plainly(module))
    ):
        return None
    first, second = _plain_linears(parent, plan.inputs), _plain_linears(parent, (plan.output,))
    if first is None or second is None or not second.linears[0]._runs_like(first.linears[0]) or not _can_lead(lead):
        return None
    if first.layers[0].weight.shape != first.layers[-1].weight.shape:
        return None
    activation = ACTIVATIONS[GATED[plan.function] if plan.gated else plan.function]
    results, stream = _run(lead, (first, second), activation, None, None)
    return applied(parent, plan.after, results.output), stream


def _by_name(plan: Attention, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments of a call, unless it must take the module's own forward."""
    given = dict(zip(plan.names, args, strict=False), **kwargs)
    if len(given) < len(args) + len(kwargs) or not (plan.takes_others or all([name in plan.names for name in given])):
        return None
    for name, is_passed in plan.passed:
        if is_passed is None and given.get(name) is not None:
            return None
    cache = None if plan.cache is None else given.get(plan.cache)
    return given if cache is None or type(cache).__name__ == "DynamicCache" else None


def _tables(plan: Attention, given: Any, stream: Tensor) -> tuple[Any, Any] | None:
    """The cosines and the sines as the kernel reads them, if it can."""
    if plan.heads.rotary == 0:
        return None, None
    if not isinstance(given, tuple) or len(given) != 2:
        return None
    for table in given:
        if table is None or not is_ordinary(table) or table.requires_grad or table.shape != given[0].shape:
            return None
    shape, width = given[0].shape, plan.heads.width
    if len(shape) != 3 or shape[1] != stream.shape[1] or (shape[0] != 1 and shape[0] != stream.shape[0]):
        return None
    fits = shape[2] == width or (plan.takes_narrower_tables and 0 < shape[2] < width and shape[2] % 2 == 0)
    return (given[0].flatten(0, 1), given[1].flatten(0, 1)) if fits else None


def _stage(attention: nn.Module, plan: Attention, tables: tuple[Any, Any]) -> tuple[Heads, HeadTensors] | None:
    heads, norms = plan.heads, [value_at(attention, path) for path in plan.norms]
    affine, options = [None] * 4, (None, 0.0, 0.0)
    if norms:
        if not all([_is_plain_norm(norm, heads.width) for norm in norms]):
            return None
        affine = [*norms[0]._tensors(), *norms[1]._tensors()]
        query, key = [
            ("LayerNorm" if norm._style.centered else "RMSNorm", float(norm._eps()), norm._style.weight_offset)
            for norm in norms
        ]
        if query != key or (affine[0] is None) != (affine[2] is None) or (affine[1] is None) != (affine[3] is None):
            return None
        options = query  # type: ignore[assignment]
    rotary = 0 if tables[0] is None else tables[0].shape[1]
    stage = Heads(*heads[:5], rotary, heads.interleaved, False, *options, heads.norm_first)
    return stage, HeadTensors(affine[0], affine[1], affine[2], affine[3], *tables)


def _backend_keywords(plan: Attention, given: dict[str, Any], training: bool) -> dict[str, Any]:
    passed = dict(plan.passed)
    keywords = dict(plan.options[1 if training else 0])
    for name, value in given.items():
        if passed.get(name, plan.passes_others and name not in plan.names):
            keywords[name] = value
    return keywords


def _extra_tokens(attention: Any, stream: Tensor, mask: Any, keywords: dict[str, Any]) -> int:
    """Those by which SDPA is padded, unless a cache adds keys."""
    if any([isinstance(value, Tensor) for name, value in keywords.items() if name not in _POSITIONS]):
        return 0
    causal = getattr(attention, "is_causal", True) if keywords.get("is_causal") is None else keywords["is_causal"]
    return buckets.extra_after(stream.shape[1], compute_dtype(stream), stream.device, mask, causal)


def _attention_inputs(
    attention: Any, results: Results, mask: Any, cache: Any, extra: int, is_padded: bool
) -> tuple[Any, list[Tensor]]:
    if is_padded:
        heads = buckets.with_own_padding(extra, results.output, results.key, results.value)
        return buckets.padded_mask(extra, mask), heads
    heads = [results.output.transpose(1, 2), results.key.transpose(1, 2), results.value.transpose(1, 2)]
    if cache is not None:
        heads[1], heads[2] = cache.update(heads[1], heads[2], attention.layer_idx)
    return (
        buckets.padded(extra, mask, *heads) if heads[0].shape[2] == heads[1].shape[2] and extra != 0 else (mask, heads)
    )


def _output(attention: Any, plan: Attention, heads: Tensor, backend: str) -> Tensor:
    """SDPA saves its result, so a projection that reads that very tensor needs no copy of its own."""
    x, linears = heads.flatten(2).contiguous(), _plain_linears(attention, (plan.output,))
    if linears is None or backend != "sdpa" or not heads.is_contiguous():
        return value_at(attention, plan.output)(x)
    inputs = Inputs(x, (linears.as_one(),))
    return linears.linears[0]._run(inputs, structure=Structure(save_original_input=True)).output


def attention_block(
    layer: nn.Module, branch: Branch, lead: Lead, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Any, Tensor] | None:
    """What attention returns for these arguments, which follow its input; and the stream."""
    attention, plan = value_at(layer, branch.body or ()), branch.inside
    if plan is None or original_class(attention) is not plan.owner or not runs_plainly(attention):
        return None
    given, linears = _by_name(plan, args, kwargs), _plain_linears(attention, plan.projections)
    if given is None or linears is None or not _can_lead(lead) or lead.stream.dim() != 3:
        return None
    tables = _tables(plan, given.get(TABLES), lead.stream)
    stage = None if tables is None else _stage(attention, plan, tables)
    backend = attention.config._attn_implementation
    if stage is None or backend is None or not flags_hold(attention, plan.flags):
        return None

    (split, tensors), mask, keywords = stage, given.get(MASK), _backend_keywords(plan, given, attention.training)
    cache = None if plan.cache is None else given.get(plan.cache)
    extra = _extra_tokens(attention, lead.stream, mask, keywords) if backend == "sdpa" else 0
    # The block's kernel writes the padding, except in a graph or for a mode that may copy what it sees.
    pads = cache is None and not torch.compiler.is_compiling() and extra != 0 and not dispatch_mode_count()
    results, stream = _run(lead, (linears,), None, split._replace(length_step=buckets.STEP) if pads else split, tensors)
    mask, heads = _attention_inputs(attention, results, mask, cache, extra, pads)
    attend = plan.eager if backend == "eager" else plan.backends[backend]
    out, weights = attend(attention, heads[0], heads[1], heads[2], mask, **keywords)
    out = out if heads[0].shape[2] == stream.shape[1] else out[:, : stream.shape[1]]
    attended = _output(attention, plan, out, backend), weights
    run_forward_hooks(attention, attended)
    return attended, stream
