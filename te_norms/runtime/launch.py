"""Launches a Triton kernel without the per-call work of `kernel[grid]`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from te_norms.runtime import compiler
from te_norms.runtime.building import built
from te_norms.runtime.compiler import Pointer, Record, pointer_to
from te_norms.runtime.device import made_current
from te_norms.runtime.driver import Function
from te_norms.runtime.sizes import Size
from te_norms.runtime.slow_paths import summary, warn_once
from te_norms.runtime.steps import call_on_stream, run_in_torch

_INT32_END = 2**31
_ANY_COUNT, _ANY_FLOAT = 17, 0.5
_INTEGERS = frozenset((int, Size))
_kernel_variant = functools.cache(lambda *description: object())  # equal launches share their binaries


def _examples(arguments: Sequence[Any], device: torch.device, values: list[Any], are_counts: Any) -> tuple[Any, ...]:
    """For each argument, an example with only the properties that a binary may assume. Appends to `values` what the
    launch will pass.

    Triton compiles in dtypes, `None`s, integers that are 1, and which integers and addresses 16 divides. Kernels are
    compiled from these examples, and so cannot depend on anything else.
    """
    examples = []
    for argument, is_count in zip(arguments, are_counts, strict=False):
        kind = type(argument)
        if argument is None:
            example: Any = None
        elif kind in _INTEGERS:
            if is_count:
                example = _ANY_COUNT
            elif argument == 1:
                examples.append(1)
                continue
            else:
                example = (17 if argument % 16 else 16) + (_INT32_END if argument >= _INT32_END else 0)
            values.append(argument)
        elif isinstance(argument, float):
            example = _ANY_FLOAT
            values.append(argument)
        elif isinstance(argument, tuple):
            example = tuple.__new__(kind, _examples(argument, device, values, (is_count,) * len(argument)))
        elif argument.device != device:
            raise ValueError(f"a kernel on {device} was given a tensor on {argument.device}")
        else:
            address = argument.data_ptr()
            if isinstance(argument, torch.Tensor) and (argument.is_neg() or (not address and argument.numel())):
                cause = "is a negated view" if address else "has no memory: its storage may have been freed"
                raise ValueError(f"a kernel was given a tensor of shape {tuple(argument.shape)} that {cause}")
            example = pointer_to(argument.dtype, not address % 16)
            values.append(address)
        examples.append(example)
    return tuple(examples)


def _codes(examples: Sequence[Any]) -> Iterator[str]:
    for example in examples:
        if isinstance(example, tuple):
            yield from _codes(example)
        elif isinstance(example, Pointer):
            yield "Q"
        elif isinstance(example, float):
            yield "f"
        elif example not in (None, 1):
            yield "q" if example >= _INT32_END else "i"


def _warn_of_slow_launches(cause: str) -> None:
    warn_once(f"kernels are launched through Triton, which takes more host time, because {cause}")


class Launch:
    """A kernel with its compile-time arguments, which come last in its signature.

    The kernel lists as `do_not_specialize` the parameters that follow the token count, so one binary serves them all.
    """

    def __init__(self, kernel: Any, constants: tuple[Any, ...], warps: int, registers: int | None = None) -> None:
        self.kernel = kernel
        self.options = {"num_warps": warps} | ({"maxnreg": registers} if registers else {})
        self.constants = tuple(Record(value) if isinstance(value, tuple) else value for value in constants)
        self._are_counts = compiler.unspecialized_parameters(kernel)
        self._variant = _kernel_variant(kernel.fn, constants, warps, registers)

    def __call__(self, programs: int, device: torch.device, arguments: tuple[Any, ...]) -> None:
        values: list[Any] = []
        examples = _examples(arguments, device, values, self._are_counts)
        function = None
        if (obstacle := compiler.launch_obstacle(device)) is None:
            function = built((self._variant, examples, device), device, self._build, examples)
        elif device.type == "cuda":
            _warn_of_slow_launches(obstacle)
        if function is None:
            run_in_torch(self._through_triton, programs, device, arguments)
        else:
            call_on_stream(function.launch, device, programs, *values)

    def _build(self, examples: tuple[Any, ...]) -> Function | str:
        try:
            compiled = compiler.compile_kernel(self.kernel, examples + self.constants, self.options)
            return compiler.load(compiled, list(_codes(examples)))
        except Exception as error:  # if the kernel itself is at fault, Triton's own launch will raise
            return f"{self.kernel.fn.__name__} is launched through Triton, which is slower: {summary(error)}"

    def _through_triton(self, programs: int, device: torch.device, arguments: tuple[Any, ...]) -> None:
        with made_current(device):
            self.kernel[(programs,)](*arguments, *self.constants, **compiler.OPTIONS, **self.options)
