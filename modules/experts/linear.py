"""`GroupedLinear`, as a module and as an op."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from te_norms.gemm.grouped_stage import Grouping
from te_norms.modules import parameters
from te_norms.modules.base import compute_dtype
from te_norms.modules.block.layer import Layer
from te_norms.modules.block.plan import Structure
from te_norms.modules.experts.base import Counts, GroupedModule, counts_on_device
from te_norms.modules.parallel.sharding import share_of
from te_norms.modules.parameters import Device, InitMethod
from te_norms.modules.stored_parameters import SCALE_SUFFIX
from te_norms.runtime.checks import check_choice, check_companion, check_size, refuse_unless_default


class _GroupedLayer(GroupedModule):
    """Its weight and its bias are each a parameter for every group, or a single stacked one."""

    save_original_input = False
    _alternates = False  # weight0, bias0, weight1...: an optimizer's state dict goes by Transformer Engine's order

    def _add_layer(
        self, groups: int, shape: tuple[int, int], bias: bool, single: tuple[bool, bool], where: Any
    ) -> None:
        check_size("the number of groups", groups)
        check_size("out_features", shape[0])
        check_size("in_features", shape[1])
        self._groups, (self.out_features, self.in_features), self.use_bias = int(groups), shape, bias
        self.single_grouped_weight, self.single_grouped_bias = single
        self._names = {
            kind: [kind] if is_single else [f"{kind}{group}" for group in range(groups)]
            for kind, is_single in zip(("weight", "bias"), single, strict=True)
        }
        names = self._names["weight"] + self._names["bias"]
        if self._alternates and not any(single):
            names = [f"{kind}{group}" for group in range(groups) for kind in self._names]
        for name in names:
            if name.startswith("weight"):
                parameters.add_weight(self, name, (groups, *shape) if single[0] else shape, where)
            else:
                parameters.add_bias(self, name, (groups, shape[0]) if single[1] else shape[0], bias, where)

    def _parts(self, kind: str) -> tuple[Tensor, ...]:
        return tuple([getattr(self, name) for name in self._names[kind]])

    def _reset(self, init_method: InitMethod | None, tracker: Any, tracker_name: str | None = None) -> None:
        parameters.materialize(self)
        init_method = parameters.for_each_expert(init_method) if self.single_grouped_weight else init_method
        for weight in self._parts("weight"):
            parameters.reset_layer(weight, None, init_method, tracker, tracker_name)
        for bias in self._parts("bias"):
            nn.init.zeros_(bias)

    def _describe(self) -> Structure:
        return Structure(save_original_input=self.save_original_input, grouping=Grouping(self._groups))

    def _weight_names(self) -> tuple[tuple[str, ...], ...]:
        return (tuple(self._names["weight"]),)

    def _stacked_bias(self) -> Tensor:
        biases = self._parts("bias")
        return biases[0] if self.single_grouped_bias else torch.stack(biases)

    def _multiply(self, x: Tensor, counts: Counts, adds_bias: bool, is_first_microbatch: bool | None = None) -> Tensor:
        layer = Layer.joined(self._parts("weight"), self._stacked_bias() if adds_bias and self.use_bias else None)
        return self._run_sorted(x, counts, (layer,), is_first_microbatch)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Takes either form of the parameters."""
        for kind, suffix in (("weight", ""), ("bias", ""), ("weight", SCALE_SUFFIX)):
            names, single = self._names[kind], prefix + kind + suffix
            separate = [f"{prefix}{kind}{group}{suffix}" for group in range(self._groups)]
            if names == [kind] and single not in state_dict and all(key in state_dict for key in separate):
                state_dict[single] = torch.stack([state_dict.pop(key) for key in separate])
            elif names != [kind] and len(state_dict.get(single, ())) == self._groups and separate[0] not in state_dict:
                state_dict.update(zip(separate, state_dict.pop(single), strict=True))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self._groups}, in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"


class GroupedLinear(_GroupedLayer):
    """A `Linear` for each of `num_gemms` groups of rows, all in one launch. The arguments are Transformer Engine's.

    Args:
        single_grouped_weight, single_grouped_bias: one stacked `weight` or `bias`, in place of `weight0`, `weight1`...
        parallel_mode: only divides a size by `tp_size`. The caller communicates.
        use_grouped_tensor: either value gives the one launch.
    """

    _structure_fields = ("save_original_input",)
    _alternates = True

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        init_method: InitMethod | None = None,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        device: Device = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        use_grouped_tensor: bool | None = None,
        parallel_mode: str | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        name: str | None = None,
        **unsupported: object,
    ) -> None:
        super().__init__()
        refuse_unless_default(
            "GroupedLinear", unsupported, {"ub_overlap_rs": False, "ub_overlap_ag": False, "ub_name": None}
        )
        check_choice("parallel_mode", parallel_mode, (None, "column", "row"))
        check_choice("use_grouped_tensor", use_grouped_tensor, (None, True, False))
        check_size("tp_size", tp_size)
        self.tp_size = tp_size if tp_group is None else dist.get_world_size(tp_group)
        if self.tp_size > 1 and bias:
            raise ValueError("GroupedLinear cannot have a bias with tp_size > 1, since the caller sums its results")
        self.num_gemms, self.init_method, self.return_bias, self.name = num_gemms, init_method, return_bias, name
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.parallel_mode, self.sequence_parallel = parallel_mode, bool(sequence_parallel) and self.tp_size > 1
        self.save_original_input = save_original_input
        if parallel_mode == "column":
            out_features = share_of("out_features", out_features, self.tp_size)
        elif parallel_mode == "row":
            in_features = share_of("in_features", in_features, self.tp_size)
        single, where = (single_grouped_weight, single_grouped_bias), parameters.factory(device, params_dtype)
        self._add_layer(num_gemms, (out_features, in_features), bias, single, where)
        for shard in self._parts("weight") if parallel_mode and self.tp_size > 1 else ():
            dim = shard.dim() - 1 - (parallel_mode == "column")
            vars(shard).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=1)
        self._start(1, fuse_wgrad_accumulation, delay_wgrad_compute)
        self.reset_parameters(parameters.on_meta(self))

    def reset_parameters(self, defer_init: bool = False) -> None:
        """Also gives memory to parameters that were built on the meta device. `defer_init=True` does nothing."""
        if not defer_init:
            self._reset(self.init_method, self.get_rng_state_tracker, self.rng_tracker_name)

    def forward(
        self,
        inp: Tensor,
        m_splits: Counts,
        is_first_microbatch: bool | None = None,
        out: None = None,
        dgrad_out: None = None,
    ) -> Any:
        """`m_splits` has the number of rows of each group. Any numbers will do: they need no padding."""
        if out is not None or dgrad_out is not None:
            raise NotImplementedError("GroupedLinear allocates its results itself: leave out and dgrad_out at None")
        result = self._multiply(inp, m_splits, not self.return_bias, is_first_microbatch)
        if not self.return_bias:
            return result
        biases = [self._returned_bias(bias, compute_dtype(inp)) for bias in self._parts("bias")]
        return result, biases[0] if self.single_grouped_bias else biases


class GroupedLinearOp(_GroupedLayer):
    """`ops.GroupedLinear`. The counts are an extra input; with `scale_bias`, so is a factor for each row's bias."""

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        delay_wgrad_compute: bool = False,
        scale_bias: bool = False,
    ) -> None:
        super().__init__()
        self.num_groups, self.rng_state_tracker_function = num_groups, rng_state_tracker_function
        self.num_extra_inputs = 2 if scale_bias and bias else 1
        single, where = (single_grouped_weight, single_grouped_bias), parameters.factory(device, dtype)
        self._add_layer(num_groups, (out_features, in_features), bias, single, where)
        self._start(1, accumulate_into_main_grad, delay_wgrad_compute)
        if not parameters.on_meta(self):
            self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset(functools.partial(nn.init.kaiming_uniform_, a=math.sqrt(5)), self.rng_state_tracker_function)

    def forward(self, input: Tensor, split_sizes: Counts, scales: Tensor | None = None) -> Tensor:
        if (scales is not None) != (self.num_extra_inputs == 2):
            raise TypeError(
                "GroupedLinear takes a factor for each row if, and only if, it has a bias and scale_bias=True"
            )
        if scales is None:
            return self._multiply(input, split_sizes, True)
        counts = counts_on_device(split_sizes, input)
        check_companion("the factors of the bias", scales, (input.numel() // input.shape[-1],), input)
        out, row = self._multiply(input, counts, False), torch.arange(scales.shape[0], device=counts.device)
        group = torch.searchsorted(counts.cumsum(0)[:-1], row, right=True)
        # In fp32, or backward would sum each group's rows in the bias's dtype.
        biases = self._stacked_bias().float()[group]
        return out + (scales[:, None] * biases).to(out.dtype).view(out.shape)
