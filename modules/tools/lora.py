"""PEFT's LoRA layer around a `Linear` or a `LayerNormLinear`. Only a call from PEFT imports this module."""

import warnings
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from te_norms.modules.fusible.basic import dense
from te_norms.modules.linear import LayerNormLinear, Linear
from te_norms.modules.lora.merging import merging, unmerging
from te_norms.modules.lora.reading import active_adapters
from te_norms.norms.functional import layer_norm, rms_norm
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.internals import is_unobserved

_NATIVE = (Linear, LayerNormLinear)  # a subclass may have a forward that takes no adapters


def _refuse(what: str) -> None:
    raise NotImplementedError(f"LoRA on a te_norms layer does not support {what}")


def _refuse_sharded(base: Any) -> None:
    if base.tp_size > 1 or base._parallel is not None:
        _refuse("tensor parallelism")


def check_config(base: Any, config: Any) -> None:
    _refuse_sharded(base)
    if base.weight_names != ["weight"]:  # PEFT would look for `weight` and `bias`
        if config.init_lora_weights not in (True, False, "gaussian"):
            _refuse(f"init_lora_weights={config.init_lora_weights!r} with parameters_split")
        if config.bias != "none" and base.use_bias:
            _refuse(f"bias={config.bias!r} with parameters_split")


def _gemm_input(base: Any, inp: Tensor | QuantizedTensor, results: tuple[Tensor, ...], has_stream: bool) -> Tensor:
    """What the base layer's weight multiplied, in high precision."""
    if not isinstance(base, LayerNormLinear):
        return dense(inp)
    if base.return_layernorm_output:
        return results[1 + base.return_bias]
    x = results[-1] if has_stream else inp.dequantize() if isinstance(inp, QuantizedTensor) else inp
    options: Any = {"eps": base.eps, "weight_offset": float(base.zero_centered_gamma), "out_dtype": results[0].dtype}
    if base.normalization == "LayerNorm":
        return layer_norm(x, base.layer_norm_weight, base.layer_norm_bias, **options)
    return rms_norm(x, base.layer_norm_weight, **options)


class LoraLinear(lora.Linear):
    """Adds the adapters to the first of the base layer's results, and passes the others on."""

    def resolve_lora_variant(self, **kwargs: Any) -> None:
        if (variant := super().resolve_lora_variant(**kwargs)) is not None:
            _refuse(type(variant).__name__.removesuffix("LinearVariant"))

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        if "config" in kwargs:  # for a second adapter; an older PEFT passes the fields instead
            check_config(self.get_base_layer(), kwargs["config"])
        self.fan_in_fan_out = False  # a config's `True` is for the Conv1D layers of the same model
        super().update_layer(*args, **kwargs)

    def forward(
        self,
        inp: Tensor | QuantizedTensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
        **keywords: Any,
    ) -> Any:
        base = self.get_base_layer()
        if keywords.pop("adapter_names", None) is not None:
            _refuse("adapter_names, since the batch may be any dimension")
        if self.disable_adapters and self.merged:
            self.unmerge()
        active = [] if self.disable_adapters or self.merged else [a for a in self.active_adapters if a in self.lora_A]
        if active:
            _refuse_sharded(base)
            if fp8_output or fp8_grad:
                _refuse(f"{'fp8_output' if fp8_output else 'fp8_grad'}=True until the adapter is merged")
            fuses = type(self.base_layer) in _NATIVE and is_unobserved(base)
            if fuses and (adapters := active_adapters(self, base.out_features, inp.dtype)) is not None:
                return base(inp, is_first_microbatch, _adapters=adapters, **keywords)
        result = self.base_layer(inp, is_first_microbatch, fp8_output, fp8_grad, **keywords)
        if not active:
            return result

        results = result if isinstance(result, tuple) else (result,)
        has_stream = keywords.get("residual") is not None or keywords.get("return_residual", False)
        x, out = _gemm_input(base, inp, results, has_stream), results[0]
        for name in active:
            down, up = self.lora_A[name], self.lora_B[name]
            out = (
                out
                + up(down(self.lora_dropout[name](self._cast_input_dtype(x, down.weight.dtype)))) * self.scaling[name]
            )
        out = out.to(results[0].dtype)
        return (out, *results[1:]) if isinstance(result, tuple) else out

    @torch.no_grad()
    def _add_to_base(self, adapter: str, sign: int, safe: bool) -> None:
        """Through the parameters and not their `.data`, so that a cache of FP8 weights sees the change."""
        base = self.get_base_layer()
        deltas = [(base.weight_names, self.get_delta_weight(adapter))]
        if self.lora_bias[adapter]:
            if not base.use_bias:
                raise ValueError("an adapter with lora_bias=True cannot be merged into a layer with bias=False")
            deltas.append((base.bias_names, self.lora_B[adapter].bias * self.scaling[adapter]))
        sums = []
        for names, delta in deltas:
            parts = [getattr(base, name) for name in names]
            pieces = delta.split([part.shape[0] for part in parts])
            sums += [
                (part, part.add(piece, alpha=sign).to(part.dtype)) for part, piece in zip(parts, pieces, strict=True)
            ]
        if safe and not all(total.isfinite().all() for _, total in sums):
            raise ValueError(f"merging the adapter {adapter!r} would give weights that are not finite")
        for part, total in sums:
            part.copy_(total)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        with merging(self, self.get_base_layer().weight_names):
            for adapter in check_adapters_to_merge(self, adapter_names):
                if adapter in self.lora_A:
                    self._add_to_base(adapter, 1, safe_merge)
                    self.merged_adapters.append(adapter)

    def unmerge(self) -> None:
        if not self.merged:
            warnings.warn("no adapter is merged, so there is nothing to unmerge", stacklevel=2)
        with unmerging(self, self.get_base_layer().weight_names):
            while self.merged_adapters:
                if (adapter := self.merged_adapters.pop()) in self.lora_A:
                    self._add_to_base(adapter, -1, False)
