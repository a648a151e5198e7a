"""`ParallelStyle`s for `torch.distributed.tensor.parallel.parallelize_module`."""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from te_norms.modules.attention.multihead import MultiheadAttention
from te_norms.modules.linear import LayerNormLinear, Linear
from te_norms.modules.mlp import LayerNormMLP
from te_norms.modules.parallel.boundary import Boundary
from te_norms.modules.parallel.sharding import Sharding, share_of
from te_norms.quantization.weight import FP8Weight


class _MeshBoundary(Boundary):
    """Also takes DTensors, and may return them."""

    def __init__(self, sharding: Sharding, mesh: DeviceMesh, use_local_output: bool) -> None:
        super().__init__(sharding)
        self.mesh, self.returns_dtensors = mesh, not use_local_output

    def _placement(self, feature_sharded: bool, x: Tensor) -> Placement:
        if feature_sharded:
            return Shard(x.dim() - 1)
        return Replicate() if self.sequence_dim is None else Shard(self.sequence_dim)

    def _local_input(self, x: Any) -> Any:
        if not isinstance(x, DTensor):
            return x
        if x.device_mesh != self.mesh:
            raise ValueError(f"the input is on {x.device_mesh}, but the module is on {self.mesh}")
        if self.sequence_dim is not None and self.sequence_dim < x.dim() - 1:
            share_of("the sequence length", x.shape[self.sequence_dim], self.size)
        return x.redistribute(placements=[self._placement(not self.column, x)]).to_local()

    def _result(self, tensor: Tensor, feature_sharded: bool = False) -> Any:
        if not self.returns_dtensors:
            return tensor
        return DTensor.from_local(tensor, self.mesh, [self._placement(feature_sharded, tensor)])

    # A DTensor's gradient says for itself whether it is still to be summed over the ranks.
    def _gathered(self, norm_output: Tensor) -> Any:
        if not self.returns_dtensors:
            return super()._gathered(norm_output)
        return self._result(norm_output).redistribute(placements=[Replicate()])

    def returned_bias(self, bias: Any) -> Any:
        if not self.returns_dtensors:
            return super().returned_bias(bias)
        return bias.redistribute(placements=bias.placements)


class _Style(ParallelStyle):
    _takes: ClassVar[tuple[type[nn.Module], ...]]
    _column: ClassVar[bool]
    _row: ClassVar[bool]

    def __init__(self, *, sequence_dim: int | None = None, use_local_output: bool = True) -> None:
        super().__init__()
        if sequence_dim is not None and (type(sequence_dim) is not int or sequence_dim < 0):
            raise ValueError(f"sequence_dim must be None or an integer, 0 or more, got {sequence_dim!r}")
        self.sequence_dim, self.use_local_output = sequence_dim, use_local_output

    def __repr__(self) -> str:
        return f"{type(self).__name__}(sequence_dim={self.sequence_dim}, use_local_output={self.use_local_output})"

    def _sharded_dims(self, module: Any) -> dict[str, int]:
        """The dimension along which each parameter is sharded. The others are replicated."""
        raise NotImplementedError

    def _check_kind(self, module: Any, mesh: DeviceMesh) -> None:
        style = type(self).__name__
        if not isinstance(module, self._takes):
            takes = " or ".join(f"te_norms.{cls.__name__}" for cls in self._takes)
            raise TypeError(f"te_norms.parallel.{style} takes {takes}, got {type(module)}")
        if mesh.ndim != 1:
            raise ValueError(f'{style} needs a mesh of one dimension, such as mesh["tp"], got {mesh}')
        if getattr(module, "tp_size", 1) > 1 or any(
            isinstance(parameter, DTensor) for parameter in module.parameters()
        ):
            raise ValueError(f"{style} needs a module that is not sharded yet: apply it once, before fully_shard")

    def _check(self, module: Any, mesh: DeviceMesh) -> None:
        self._check_kind(module, mesh)
        if module.fuse_wgrad_accumulation or module._deferred is not None:
            raise NotImplementedError(
                f"{type(self).__name__} does not support fuse_wgrad_accumulation or delay_wgrad_compute: "
                "build with tp_group instead"
            )
        if any(isinstance(parameter, FP8Weight) for parameter in module.parameters()):
            raise NotImplementedError(f"{type(self).__name__} cannot shard weights in FP8: build with tp_group instead")
        dims = self._sharded_dims(module)
        for name, parameter in module.named_parameters(recurse=False):
            if name in dims:
                share_of(f"dimension {dims[name]} of {name}", parameter.shape[dims[name]], mesh.size())

    def _distribute(self, module: nn.Module, dims: dict[str, int], mesh: DeviceMesh) -> None:
        for name, parameter in list(module.named_parameters(recurse=False)):
            placement = Shard(dims[name]) if name in dims else Replicate()
            shard = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=self.src_data_rank)
            module.register_parameter(name, nn.Parameter(shard, parameter.requires_grad))

    def _join(self, module: Any, mesh: DeviceMesh, gated: bool) -> None:
        group, size, rank = mesh.get_group().group_name, mesh.size(), mesh.get_local_rank()
        sharding = Sharding(group, size, rank, self._column, self._row, self.sequence_dim, gated and size > 1)
        vars(module).update(tp_size=size, sequence_parallel=self.sequence_dim is not None)
        module._parallel = _MeshBoundary(sharding, mesh, self.use_local_output)

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        self._check(module, device_mesh)
        self._distribute(module, self._sharded_dims(module), device_mesh)
        self._join(module, device_mesh, module._gated)
        module._scaling.move(module._device())
        return module


class ColwiseParallel(_Style):
    """Shards the output features of a `Linear` or a `LayerNormLinear`; with `parameters_split`, those of each part.

    Args:
        sequence_dim: the input is sharded along this dimension, and gathered after the norm and the cast.
        use_local_output: `False` returns DTensors.
    """

    _takes, _column, _row = (Linear, LayerNormLinear), True, False

    def _sharded_dims(self, module: Any) -> dict[str, int]:
        if len(module.weight_names) > 1 and not self.use_local_output:
            raise NotImplementedError(
                "with parameters_split each rank's output is its share of every part, which no placement describes: "
                "leave use_local_output at True"
            )
        return dict.fromkeys(module.weight_names + module.bias_names, 0)


class RowwiseParallel(_Style):
    """Shards the input features of a `Linear`, and sums the ranks' products.

    Args:
        sequence_dim: the output is sharded along this dimension, rather than replicated.
        use_local_output: `False` returns DTensors.
    """

    _takes, _column, _row = (Linear,), False, True

    def _sharded_dims(self, module: Any) -> dict[str, int]:
        return dict.fromkeys(module.weight_names, 1)


class MLPParallel(_Style):
    """Shards the hidden features of a `LayerNormMLP`: fc1 by columns and fc2 by rows.

    Args:
        sequence_dim: the input and the output are sharded along this dimension, rather than replicated.
        use_local_output: `False` returns DTensors.
    """

    _takes, _column, _row = (LayerNormMLP,), True, True

    def _sharded_dims(self, module: Any) -> dict[str, int]:
        return {"fc1_weight": 0, "fc1_bias": 0, "fc2_weight": 1}


class AttentionParallel(_Style):
    """Shards the heads of a `MultiheadAttention`. Its results are plain tensors.

    Args:
        sequence_dim: the input and the output are sharded along this dimension, rather than replicated.
    """

    _takes, _column, _row = (MultiheadAttention,), True, False

    def __init__(self, *, sequence_dim: int | None = None) -> None:
        super().__init__(sequence_dim=sequence_dim)

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        self._check_kind(module, device_mesh)
        share_of("num_gqa_groups", module.num_gqa_groups, device_mesh.size())
        joined = getattr(module, "key_value" if module.attention_type == "cross" else module._first_name())
        columns = [getattr(module, module._first_name())] + [joined] * (module.attention_type == "cross")
        styles: list[tuple[_Style, Any]] = [(ColwiseParallel(sequence_dim=self.sequence_dim), each) for each in columns]
        styles.append((RowwiseParallel(sequence_dim=self.sequence_dim), module.proj))
        for style, projection in styles:
            style._check(projection, device_mesh)
        if len(joined.weight_names) == 1 and not module.qkv_weight_interleaved:
            raise NotImplementedError(
                "a slice of a fused weight holds whole groups of heads only with qkv_weight_interleaved=True"
            )

        for style, projection in styles:
            style.src_data_rank = self.src_data_rank
            style._apply(projection, device_mesh)
        for norm in filter(None, (module.q_norm, module.k_norm)):
            self._distribute(norm, {}, device_mesh)
        self._distribute(module.core_attention, {"softmax_offset": 0}, device_mesh)
        self._join(module.core_attention, device_mesh, False)
        module._count_own_heads(module.core_attention)
        return module
