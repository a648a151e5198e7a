"""Corrects Triton's interpreter where it disagrees with a GPU, so that the real kernels can be tested on a CPU.

Its float casts round wrongly and do not saturate, and its `tl.maximum` keeps a NaN that the hardware drops.
"""

import dataclasses
import functools
import inspect
import os
import sys
import types
from typing import Any

import ml_dtypes
import numpy as np


def _correct_casts(interpreter: Any, tl: Any) -> None:
    narrow = {
        tl.bfloat16: ml_dtypes.bfloat16,
        tl.float8e4nv: ml_dtypes.float8_e4m3fn,
        tl.float8e5: ml_dtypes.float8_e5m2,
    }

    def cast(_builder: Any, source: Any, target: Any, _rounding: Any = None) -> Any:
        values, target = source.data, target.scalar
        if source.dtype.scalar in narrow:
            values = values.view(narrow[source.dtype.scalar]).astype(np.float32)
        stored = interpreter._get_np_dtype(target)
        if target not in narrow:
            return interpreter.TensorHandle(values.astype(stored), target)
        if target.is_fp8():
            limit = float(ml_dtypes.finfo(narrow[target]).max)
            values = np.clip(values, -limit, limit)
        return interpreter.TensorHandle(values.astype(np.float32).astype(narrow[target]).view(stored), target)

    interpreter.InterpreterBuilder.cast_impl = cast
    interpreter.InterpreterBuilder.create_fp_to_fp = cast


def _correct_scalars(interpreter: Any, tl: Any) -> None:
    builder = interpreter.InterpreterBuilder
    builder.create_maxnumf = lambda self, a, b: self.binary_op(a, b, np.fmax)
    builder.create_minnumf = lambda self, a, b: self.binary_op(a, b, np.fmin)
    binary_op = builder.binary_op

    def typed_binary_op(self: Any, a: Any, b: Any, operation: Any) -> Any:
        result = binary_op(self, a, b, operation)
        # A comparison keeps its operands' type, so a scalar one spreads into a mask of integers, which 3.9 refuses.
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    builder.binary_op = typed_binary_op
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # NumPy 2.4 needs `item`

    interpreter._patch_lang_tensor = patch_with_index


def _quieten_and_hasten(interpreter: Any, tl: Any) -> None:
    run_grid = interpreter.GridExecutor.__call__

    def run_quietly(self: Any, *args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):  # kernels make infinities and NaNs on purpose
            return run_grid(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = run_quietly
    # The launch has already patched `triton.language`; patching it again on each helper call is most of the run time.
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    patch_language, both = interpreter._patch_lang, types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    interpreter._patch_lang = lambda _kernel: patch_language(both)


def _skip_repeated_work(interpreter: Any) -> None:
    builder = interpreter.interpreter_builder
    # The overflow checks are computed for every integer operation, and then read only in debug mode.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    numpy_dtype = interpreter._get_np_dtype
    known_dtypes: dict[str, Any] = {}

    def remembered_dtype(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in known_dtypes:
            known_dtypes[name] = numpy_dtype(dtype)
        return known_dtypes[name]

    interpreter._get_np_dtype = remembered_dtype


def _remember_builtins(interpreter: Any, tl: Any) -> None:
    """Each launch would search the language for its builtins, and wrap each one anew."""
    builtin_names = functools.cache(lambda owner: [name for name, _ in inspect.getmembers(owner, tl.core.is_builtin)])
    semantic = interpreter.interpreter_semantic

    @functools.cache
    def interpreted(builtin: Any) -> Any:
        return lambda *args, _semantic=None, **kwargs: builtin(*args, _semantic=semantic, **kwargs)

    def patch_builtins(owner: Any, _builder: Any, scope: Any) -> None:
        for name in builtin_names(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):  # unless something has patched it already
                scope.set_attr(owner, name, interpreted(member))

    interpreter._patch_builtin = patch_builtins


def _remember_derived_types(interpreter: Any, tl: Any) -> None:
    """Each broadcast of a scalar derives two block types."""
    with_element_ty, to_ir, builder = (
        tl.block_type.with_element_ty,
        tl.block_type.to_ir,
        interpreter.interpreter_builder,
    )
    retyped: dict[tuple[str, str], Any] = {}
    lowered: dict[str, Any] = {}

    def remembered_retyping(self: Any, scalar: Any) -> Any:
        if (key := (self.name, scalar.name)) not in retyped:
            retyped[key] = with_element_ty(self, scalar)
        return retyped[key]

    def remembered_lowering(self: Any, target: Any) -> Any:
        if target is not builder:
            return to_ir(self, target)
        if self.name not in lowered:
            lowered[self.name] = to_ir(self, builder)
        return lowered[self.name]

    tl.block_type.with_element_ty, tl.block_type.to_ir = remembered_retyping, remembered_lowering


def _remember_shapes(interpreter: Any, tl: Any) -> None:
    """Triton builds and names a tuple type for each shape that it checks or compares, several times an operation."""
    describe_block, describe_tensor, equals = tl.block_type.__init__, tl.tensor.__init__, tl.tuple.__eq__
    broadcast = interpreter.TritonSemantic.broadcast_impl_value
    blocks: dict[tuple[str, str], dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}
    shapes: dict[str, Any] = {}

    def remembered_block(self: Any, element_ty: Any, shape: Any) -> None:
        key = str(element_ty), repr(getattr(shape, "values", shape))  # as text, since 2.0 equals 2 but is no size
        if key not in blocks:
            describe_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        self.__dict__ = dict(blocks[key], element_ty=element_ty)

    def remembered_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            describe_tensor(self, None, type)
            tensors[type.name] = dict(vars(self), shape=shapes.setdefault(repr(self.shape), self.shape))
        self.__dict__ = dict(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def equals_directly(self: Any, other: Any) -> Any:
        return tl.constexpr(self.values == other) if type(other) is list else equals(self, other)

    def broadcast_if_needed(self: Any, a: Any, b: Any) -> Any:
        return (a, b) if a.shape is b.shape else broadcast(self, a, b)

    tl.block_type.__init__, tl.tensor.__init__ = remembered_block, remembered_tensor
    tl.tuple.__eq__, interpreter.TritonSemantic.broadcast_impl_value = equals_directly, broadcast_if_needed


@functools.cache
def enable_interpreter() -> None:
    """Makes this process run Triton kernels on the CPU. Call it before anything imports Triton."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("enable_interpreter() must run before Triton is imported")
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.runtime import interpreter

    _correct_casts(interpreter, tl)
    _correct_scalars(interpreter, tl)
    _quieten_and_hasten(interpreter, tl)
    _skip_repeated_work(interpreter)
    _remember_builtins(interpreter, tl)
    _remember_derived_types(interpreter, tl)
    _remember_shapes(interpreter, tl)
