"""The base of the modules with a GEMM: their call into the block."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from te_norms.gemm.stage import operand_specs
from te_norms.modules.plan import Layout
from te_norms.modules.recipe_holder import RecipeHolder
from te_norms.modules.run import Tensors, check_tensors, run_block
from te_norms.modules.weight_gradients import accumulation_for
from te_norms.quantization.quantizers import quantize_to
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.device import capabilities
from te_norms.runtime.options import at_trace_time, decode, encode


def compute_dtype(x: Tensor) -> torch.dtype:
    """`torch.autocast`'s dtype where that is on, else the input's."""
    if torch._C._is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


@at_trace_time
def _output_spec(scheme_text: str, device: torch.device) -> str:
    return encode(operand_specs(decode(scheme_text), capabilities(device))[0]._replace(swizzled=False))


class FP8Module(RecipeHolder):
    """A module that runs as a block. Subclasses give its `Layout` and its tensors."""

    _layout_fields: ClassVar[tuple[str, ...]] = ()  # assigning one of these attributes changes the layout

    def _start(self, gemms: int, fuse_wgrad_accumulation: bool = False, delay_wgrad_compute: bool = False) -> None:
        """Call at the end of the constructor."""
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self._deferred: list[Callable[[], None]] | None = [] if delay_wgrad_compute else None
        self._start_scaling(gemms)
        self._refresh_layout()

    def _layout(self) -> Layout:
        return Layout()

    def _refresh_layout(self) -> None:
        layout = self._layout()
        self._gated = layout.activation is not None and layout.activation.gated
        self._layout_text = encode(layout)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._layout_fields and "_layout_text" in self.__dict__:
            self._refresh_layout()

    def _run(
        self,
        tensors: Tensors,
        is_first_microbatch: bool | None = None,
        return_input: bool = False,
        quantized: QuantizedTensor | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> tuple[Any, Tensor | None, Tensor | None]:
        """The output, the norm's output and the residual stream. For a `quantized` input, `tensors` has its anchor."""
        check_tensors(tensors, self._gated)
        accumulation = None
        if self.fuse_wgrad_accumulation and torch.is_grad_enabled():
            accumulation = accumulation_for(tensors[4::2], is_first_microbatch)
        if self._deferred is not None and torch.compiler.is_compiling():
            raise NotImplementedError("delay_wgrad_compute=True cannot be compiled")

        x, settings = tensors[0], self._settings()
        recipe = settings.recipe
        scheme_text = recipe._text if recipe is not None and settings.enabled else None
        scaling = (
            None if recipe is None or recipe._rule is None else self._scaling_for(settings, recipe._rule, x.device)
        )
        given = None
        if quantized is not None and scheme_text is not None:
            given = quantized._spec_text, quantized._parts
        elif quantized is not None and not quantized._has_dense:
            tensors = (quantized.dequantize(), *tensors[1:])
        cache = self._cache_for(is_first_microbatch, scheme_text)

        out, norm_output, stream = run_block(
            self._layout_text, scheme_text, settings.calibrating, compute_dtype(x), tensors, scaling,
            return_input, given, fp8_grad, cache, accumulation, self._deferred,
        )  # fmt: skip
        if fp8_output and scheme_text is not None:
            order = (_output_spec(scheme_text, x.device), True, torch.is_grad_enabled(), None, None)
            out = quantize_to(order, out, out.dtype)
        return out, norm_output, stream

    def backward_dw(self) -> None:
        """Computes the weight gradients of the oldest backward pass that `delay_wgrad_compute=True` put off."""
        if self._deferred:
            pending = sum(weight is not None and weight.requires_grad for weight in self._weights())
            for _ in range(min(pending, len(self._deferred))):
                self._deferred.pop(0)()

    def _weights(self) -> tuple[Tensor | None, ...]:
        """One parameter of each GEMM's weight."""
        raise NotImplementedError
