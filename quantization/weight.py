"""`FP8Weight`: a parameter that holds FP8 codes and their scales, and passes for a tensor in high precision."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from te_norms.quantization import weight_codes
from te_norms.quantization.formats import E4M3
from te_norms.quantization.outputs import Matrix
from te_norms.quantization.spec import BLOCK_1D, BLOCK_2D, MX_BLOCK, ROW, TENSOR, Spec
from te_norms.quantization.weight_codes import Block, blank, covers, grid_shape, regridded
from te_norms.runtime.checks import FLOAT_DTYPES, check_dtype
from te_norms.runtime.internals import make_wrapper_tensor
from te_norms.runtime.ops import lazy_module
from te_norms.runtime.stand_in import packed_strides

_ops, _gather = lazy_module("te_norms.quantization.weight_ops"), lazy_module("te_norms.quantization.weight_gather")
_BLOCKS = (TENSOR, ROW, BLOCK_2D, MX_BLOCK, BLOCK_1D)  # where two have the same grid, they mean the same
Window = tuple[Sequence[int], Sequence[int], int]  # a view's shape, strides and offset


class FP8Weight(Tensor):
    """A matrix, or a stack of one for each expert. Layers multiply its `codes`; any other op sees `dequantize()`.

    A view keeps the codes and the scales of its base, and differs only in its own shape, strides and offset.
    A shard that cuts through the blocks of `spec` has scales for each row instead, and `is_cut`.
    """

    codes: Tensor
    scale_inv: Tensor
    spec: Spec
    is_cut: bool
    is_whole: bool  # not a view of a part, or in another order

    @staticmethod
    def __new__(
        cls: Any,
        codes: Tensor,
        scale_inv: Any = None,
        spec: Any = None,
        dtype: Any = None,
        is_cut: bool = False,
        window: Window | None = None,
        **as_for_a_parameter: Any,
    ) -> "FP8Weight":
        if as_for_a_parameter:
            raise NotImplementedError(
                "a weight that is stored in FP8 cannot be rebuilt, as accelerate's offloading does"
            )
        whole = tuple(codes.shape), packed_strides(codes.shape), 0
        shape, strides, offset = window or whole
        self = make_wrapper_tensor(cls, shape, strides, offset, dtype=dtype, device=codes.device)
        self.codes, self.scale_inv, self.spec, self.is_cut = codes, scale_inv, spec, is_cut
        self.is_whole = window is None or bool((tuple(shape), tuple(strides), offset) == whole)
        return self

    @classmethod
    def cast(cls, values: Tensor, spec: Spec) -> "FP8Weight":
        weight = cls(*blank(spec, values.shape, values.device), spec, values.dtype)
        weight_codes.cast_into(Matrix(weight.codes, weight.scale_inv), spec, values.detach())
        return weight

    @classmethod
    def checked(
        cls, name: str, codes: Any, scale_inv: Any, dtype: torch.dtype, block: Block | None = None
    ) -> "FP8Weight":
        """From tensors that come from outside. Without a `block`, the shape of the scales gives it."""
        check_dtype(f"the dtype of {name!r}", dtype)
        if not isinstance(codes, Tensor) or codes.dtype != E4M3 or codes.dim() not in (2, 3):
            found = f"{codes.dtype} of shape {tuple(codes.shape)}" if isinstance(codes, Tensor) else repr(codes)
            raise ValueError(f"{name!r} must be a matrix of {E4M3}, or a stack of them, got {found}")
        if not isinstance(scale_inv, Tensor):
            raise ValueError(f"{name!r} is in FP8, and has no scales")
        is_exponent = scale_inv.dtype in (torch.uint8, torch.float8_e8m0fnu)
        if not is_exponent and scale_inv.dtype not in FLOAT_DTYPES:
            raise ValueError(f"the scales of {name!r} must be floats or E8M0 exponents, got {scale_inv.dtype}")
        blocks = [each for each in ([block] if block else _BLOCKS) if (each == MX_BLOCK) == is_exponent]
        grids = {grid_shape(each, codes.shape): each for each in reversed(blocks)}
        if tuple(scale_inv.shape) not in grids:
            raise ValueError(
                f"the scales of {name!r} are {scale_inv.dtype} of shape {tuple(scale_inv.shape)}, and a weight of "
                f"shape {tuple(codes.shape)} needs {' or '.join(map(str, grids)) or 'another dtype'}"
            )
        spec = Spec(E4M3, grids[tuple(scale_inv.shape)], "ceil" if is_exponent else "exact")
        scale_inv = scale_inv.detach().view(torch.uint8) if is_exponent else scale_inv.detach().float()
        return cls(codes.detach().contiguous(), scale_inv.to(codes.device).contiguous(), spec, dtype)

    @property
    def own_spec(self) -> Spec:
        """That of `scale_inv`. A shard's scales are powers of two, so that the whole can take the largest exactly."""
        return Spec(self.spec.dtype, (1, self.spec.block[1]), "ceil") if self.is_cut else self.spec

    def window(self) -> Window:
        return self.shape, self.stride(), int(self.storage_offset())

    def with_parts(self, codes: Tensor, scale_inv: Tensor, dtype: torch.dtype | None = None) -> "FP8Weight":
        """The same view of other tensors."""
        window = None if self.is_whole else self.window()
        return FP8Weight(codes, scale_inv, self.spec, dtype or self.dtype, self.is_cut, window)

    def base_values(self, dtype: torch.dtype) -> Tensor:
        return weight_codes.decoded(Matrix(self.codes, self.scale_inv), self.own_spec, dtype)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """A plain tensor of the values that it stands for, with no gradient."""
        values = self.base_values(dtype or self.dtype)
        return values if self.is_whole else values.as_strided(*self.window()).contiguous()

    def assign(self, values: Tensor) -> None:
        """Casts `values` into the whole base. A frozen weight that is given its own values keeps its codes."""
        stored = Matrix(self.codes, self.scale_inv)
        if self.requires_grad:
            weight_codes.cast_into(stored, self.own_spec, values)
        else:
            weight_codes.cast_unless_equal(stored, self.own_spec, self.dtype, values)
        self.note_change()

    def note_change(self) -> None:
        """A layer saves these two for backward, and torch counts no change that an op of a subclass makes."""
        if not self.codes.is_inference():
            torch.autograd.graph.increment_version((self.codes, self.scale_inv))

    def plus(self, delta: Tensor) -> "FP8Weight":
        """The sum, rounded stochastically, which on average keeps a `delta` that is less than FP8's step."""
        if not self.is_whole or delta.shape != self.shape:
            raise ValueError(f"cannot add shape {tuple(delta.shape)} to an FP8 weight of {tuple(self.codes.shape)}")
        change = delta.detach().to(self.device, torch.float32)
        return self.with_parts(*weight_codes.added(Matrix(self.codes, self.scale_inv), self.own_spec, change))

    def row_range(self) -> slice | None:
        """What it takes of its base's first dimension, if it is such a run."""
        row = self.codes.shape[1:].numel()
        if self.shape[1:] != self.codes.shape[1:] or not self.is_contiguous() or self.storage_offset() % row:
            return None
        start = int(self.storage_offset()) // row
        return slice(start, start + len(self))

    def grid_rows(self, rows: slice, block: Block) -> slice | None:
        """The part of a grid for `block` that serves `rows` of the base, and no others."""
        height = 1 if self.dim() == 3 else block[0] or len(self.codes)
        if rows.start % height or (rows.stop % height and rows.stop != len(self.codes)):
            return None
        return slice(rows.start // height, -(-rows.stop // height))

    def as_stored(self, block: Block) -> Matrix | None:
        """Its own rows with scales for `block`, if those need no new rounding."""
        rows, own = self.row_range(), self.own_spec.block
        if rows is None or not covers(own, block):
            return None
        part = slice(0, 1) if block == TENSOR and self.dim() == 2 else self.grid_rows(rows, block)
        grid = regridded(self.scale_inv, own, block, grid_shape(block, self.codes.shape))
        return None if part is None else Matrix(self.codes[rows], grid[part])

    def dtype_after(self, convert: Callable[[Tensor], Tensor]) -> torch.dtype | None:
        """`convert` is what `module.to` or its kin apply. `None` if the weight cannot stay in FP8 under it."""
        floats, integers = (convert(self.codes.new_empty(0, dtype=each)).dtype for each in (self.dtype, torch.uint8))
        return floats if floats in FLOAT_DTYPES and integers == torch.uint8 else None

    def converted(self, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """As bytes, its parts change only their device."""
        if (dtype := self.dtype_after(convert)) is None:
            return convert(self.dequantize())
        codes, scale_inv = (convert(t.view(torch.uint8)).view(t.dtype) for t in (self.codes, self.scale_inv))
        return self.with_parts(codes, scale_inv, dtype)

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        """torch's setter would leave the codes as they were."""
        if not (isinstance(values, FP8Weight) and values.is_whole):
            plain = values.dequantize() if isinstance(values, FP8Weight) else values.detach()
            if self.is_whole and (plain.shape, plain.device) == (self.shape, self.device):
                twin = self.with_parts(self.codes.clone(), self.scale_inv.clone())
                twin.assign(plain)
                values = twin.with_parts(twin.codes, twin.scale_inv, plain.dtype)
            else:
                values = FP8Weight.cast(plain, self.spec)
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        vars(self).update({name: vars(values)[name] for name in FP8Weight.__annotations__})

    def __deepcopy__(self, memo: dict[int, Any]) -> "FP8Weight":
        state = copy.deepcopy(vars(self), memo)
        twin = memo[id(self)] = self.with_parts(state["codes"], state["scale_inv"]).requires_grad_(self.requires_grad)
        vars(twin).update(state)
        return twin  # type: ignore[return-value]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"codes": self.codes.view(torch.uint8)}  # plain `pickle` cannot load an FP8 tensor

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It may come from any file that `weights_only=True` admits, and kernels trust its shapes."""
        vars(self).update(state, codes=state["codes"].view(E4M3))
        own = FP8Weight.checked("a saved FP8 weight", self.codes, self.scale_inv, self.dtype, self.own_spec.block)
        self.codes, self.scale_inv = own.codes, own.scale_inv
        self.is_whole = own.window() == self.window()

    def __repr__(self) -> str:  # type: ignore[override]
        facts = f"dtype={self.dtype}, device={self.device}, requires_grad={self.requires_grad}"
        return f"FP8Weight({tuple(self.shape)}, block={self.spec.block}, {facts})"

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scale_inv"], (self.spec, self.dtype, self.is_cut, None if self.is_whole else self.window()[2])

    @staticmethod
    def __tensor_unflatten__(parts: Any, facts: Any, shape: Any, strides: Any) -> "FP8Weight":
        *options, offset = facts
        return FP8Weight(
            parts["codes"], parts["scale_inv"], *options, None if offset is None else (shape, strides, offset)
        )  # type: ignore[call-arg]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _ops().dispatch(op, args, kwargs or {})

    def fsdp_pre_all_gather(self, mesh: Any, outer_size: Any, _strides: Any, _module: Any, _policy: Any) -> Any:
        return _gather().send(self, mesh, outer_size)

    def fsdp_post_all_gather(self, gathered: Any, facts: Any, dtype: torch.dtype, *, out: Any = None) -> Any:
        return _gather().receive(self, gathered, facts, dtype, out)


torch.serialization.add_safe_globals([FP8Weight, Spec])
