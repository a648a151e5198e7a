"""The fused steps of a layer: a norm or an activation that also casts for the linear layers after it.

Wrappers and hooks can come and go at any time, so each call looks at who reads a result. Converted linear layers get
FP8 alone; if anyone else reads it, high precision is written in the same pass.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from te_norms.activations.functional import activate
from te_norms.modules.base import compute_dtype
from te_norms.modules.conversion.fallback import is_ordinary, is_ordinary_weight, value_at
from te_norms.modules.conversion.families import GATED, Path
from te_norms.modules.conversion.leaves import ConvertedLinear, ConvertedNorm
from te_norms.modules.conversion.ownership import runs_plainly
from te_norms.modules.conversion.plans import Branch, Child, Dropout, Mlp, Step
from te_norms.modules.conversion.structure import base_layer
from te_norms.modules.conversion.swap import original_class
from te_norms.quantization.order import NO_CAST, Order, attach, quantize_to, release_attached
from te_norms.runtime.checks import check_input


def _shared_order(
    parent: nn.Module, paths: Sequence[Path], device: torch.device, dense: bool = False
) -> tuple[Order, bool]:
    """The cast that the modules at `paths` share, and whether high precision is needed as well."""
    linears, trains = [], False
    for path in paths:
        child = value_at(parent, path)
        linear = None if child is None else base_layer(child)
        if isinstance(linear, ConvertedLinear) and is_ordinary_weight(linear.weight):
            linears.append(linear)
            dense = dense or linear is not child or not runs_plainly(linear)
            trains = trains or linear.weight.requires_grad
        else:
            dense = True
    # FP8 that is attached to a tensor needs that tensor's version, which neither a graph nor inference mode keeps.
    if not linears or (dense and (torch.compiler.is_compiling() or torch.is_inference_mode_enabled())):
        return NO_CAST, dense
    scheme = linears[0]._scheme() if linears[1:] else None
    for linear in linears[1:]:
        if (other := linear._scheme()) is not scheme and other != scheme:
            return NO_CAST, dense
    return linears[0]._input_order(device, trains), dense


def _handed_over(result: Any, order: Order, dense: bool) -> Any:
    return attach(result, order) if dense and order.spec is not None else result


def _drops_nothing(module: Any) -> bool:
    return type(module) is nn.Dropout and (module.p == 0 or not module.training) and runs_plainly(module)


def applied(parent: nn.Module, steps: tuple[Step, ...], x: Tensor) -> Tensor:
    for step in steps:
        if isinstance(step, Child):
            child = value_at(parent, step.path)
            x = x if _drops_nothing(child) else child(x)
        elif isinstance(step, Dropout):
            x = F.dropout(x, step.p, parent.training)
        else:
            x = x * step.factor
    return x


def _unfused_activation(plan: Mlp, module: Any, hidden: Tensor, up: Tensor | None) -> Tensor:
    if plan.gated and up is None:
        hidden, up = hidden.chunk(2, -1)
    if module is not None:
        hidden = module(hidden)
    elif plan.function in ("silu", "relu"):
        hidden = F.silu(hidden) if plan.function == "silu" else F.relu(hidden)
    else:
        hidden = F.gelu(hidden, approximate="tanh" if plan.function == "gelu" else "none")
    return hidden if up is None else hidden * up


def run_mlp(parent: nn.Module, plan: Mlp, x: Any) -> Tensor:
    hidden = value_at(parent, plan.inputs[0])(x)
    up = value_at(parent, plan.inputs[1])(x) if len(plan.inputs) == 2 else None
    module = None if plan.activation is None else value_at(parent, plan.activation)
    fits = is_ordinary(hidden) and (up is None or (up.dtype == hidden.dtype and up.shape == hidden.shape))
    if fits and (module is None or (type(module) is plan.activation_class and runs_plainly(module))):
        assert plan.function is not None
        order, dense = _shared_order(parent, (plan.output,), hidden.device)
        check_input(hidden)
        name = GATED[plan.function] if plan.gated else plan.function
        results = activate(hidden, up, None, name, (), order, hidden.dtype, hidden.dtype, dense)
        hidden = _handed_over(order.deliver(results, dense), order, dense)
    else:
        hidden = _unfused_activation(plan, module, hidden, up)
    out = value_at(parent, plan.output)(hidden)
    release_attached(hidden)
    return applied(parent, plan.after, out)


def _order_for(layer: nn.Module, branch: Branch, device: torch.device) -> tuple[Order, bool]:
    readers, body = branch.readers, layer
    if branch.body is not None:
        body = value_at(layer, branch.body)
        if original_class(body) is not readers.owner or not runs_plainly(body):
            return NO_CAST, True
    return _shared_order(body, readers.paths, device, not readers.exclusive)


def branch_input(layer: nn.Module, branch: Branch, stream: Tensor, addend: Tensor | None) -> tuple[Any, Tensor]:
    """What the branch's body reads, and the stream, after `addend` is added to that."""
    norm = None if branch.norm is None else value_at(layer, branch.norm)
    fits = is_ordinary(stream) and is_ordinary(addend)
    if fits and isinstance(norm, ConvertedNorm) and runs_plainly(norm) and norm.can_fuse():
        if addend is None or addend.shape == stream.shape:
            order, dense = _order_for(layer, branch, stream.device)
            result, stream = norm.fused(stream, addend, order, dense)
            return _handed_over(result, order, dense), stream
    stream = stream if addend is None else stream + addend
    if norm is not None:
        return norm(stream), stream
    if fits and branch.readers.paths[1:]:
        order, dense = _order_for(layer, branch, stream.device)
        if not dense and order.spec is not None:
            x = stream.to(compute_dtype(stream))
            return quantize_to(order, x, x.dtype), stream
    return stream, stream
