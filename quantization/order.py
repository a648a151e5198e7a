"""How an FP8 operand passes from its producer to its consumer: an `Order` goes one way, a `QuantizedTensor` back."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from te_norms.quantization.cast import cast
from te_norms.quantization.delayed import Scaling
from te_norms.quantization.outputs import Request
from te_norms.quantization.scheme import Scheme
from te_norms.quantization.slots import Slot
from te_norms.quantization.spec import Spec
from te_norms.quantization.tensor import QuantizedTensor, anchor_and_parts, mark_constant
from te_norms.runtime.internals import version_of
from te_norms.runtime.ops import graph_entry

_ATTACHED = "_te_norms_fp8"
_request = functools.lru_cache(maxsize=1024)(Request)


class Order(NamedTuple):
    """The cast that a quantizer, or the module that will read the result, asks of an op. With no `spec`, none."""

    spec: Spec | None = None
    rowwise: bool = False
    columnwise: bool = False
    pad: int = 1
    slot: Slot = Slot()  # a quantizer's own scale and amax
    scaling: Scaling | None = None  # or a module's delayed-scaling state, whose first input slot is used
    records: bool = False  # whether that slot's amax is raised
    scheme: Scheme | None = None  # the one that the module runs under

    def resolve(self, dtype: torch.dtype, dense: bool) -> tuple[Request, Slot]:
        """For values that are rounded to `dtype`; `dense` keeps them too. Call it inside a `graph_entry`."""
        slot, unset = self.slot, False
        if self.scaling is not None:
            slot, unset = self.scaling.slots(self.records)[0].input, self.scaling.maybe_unset[0].input
        dense = dense or self.spec is None
        return _request(dtype, dense, self.spec, self.rowwise, self.columnwise, self.pad, None, False, unset), slot

    def deliver(self, results: tuple[Any, ...], dense: bool = False) -> Any:
        """What the consumer gets. An op's results begin with the tensor that takes the gradient, and its `Parts`."""
        return results[0] if self.spec is None else QuantizedTensor(self.spec, results[0], results[1:5], dense)


NO_CAST = Order()


def attach(result: QuantizedTensor, order: Order) -> Tensor:
    """The result's high-precision values, which carry it through wrappers and hooks that know nothing of FP8."""
    tensor = result._anchor
    setattr(tensor, _ATTACHED, (result.detach(), order.scheme, version_of(tensor)))
    return tensor


def attached_to(tensor: Tensor, order_now: Callable[[], Order]) -> QuantizedTensor | None:
    """`tensor` in FP8, if it carries that, has not been changed in place since, and its reader would order the same."""
    result, scheme, version = getattr(tensor, _ATTACHED, (None, None, None))
    if result is None or version != version_of(tensor):
        return None
    order = order_now()
    if order.scheme != scheme or (order.columnwise and result.data_t is None):
        return None
    return QuantizedTensor(result._spec, tensor, result._parts, True)


def release_attached(result: Any) -> None:
    """Call once the readers have run: one may have saved the tensor for backward, and would keep the FP8 data alive."""
    if not torch.compiler.is_compiling():
        vars(result).pop(_ATTACHED, None)


class _Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, request: Request, slot: Slot, dtype: torch.dtype) -> tuple[Any, ...]:
        results = anchor_and_parts(cast(request, x, *slot), x.shape, dtype, x)
        mark_constant(ctx, *results[1:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        return grad, None, None, None


@graph_entry
def _quantize(x: Tensor, order: Order, dtype: torch.dtype) -> tuple[Any, ...]:
    return _Quantize.apply(x, *order.resolve(x.dtype, False), dtype)


def quantize_to(order: Order, x: Tensor, dtype: torch.dtype) -> QuantizedTensor:
    return order.deliver(_quantize(x, order, dtype))
