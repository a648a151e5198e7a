"""`Sequential`."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from te_norms.modules.experts.linear import GroupedLinearOp
from te_norms.modules.fusible.basic import AddExtraInput
from te_norms.modules.fusible.patterns import does_nothing, groups_of, letter_of, run_group
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.checks import check_float_tensor, refuse_unless_default


def _extra_input_count(op: nn.Module) -> int:
    return op.num_extra_inputs if isinstance(op, GroupedLinearOp) else int(isinstance(op, AddExtraInput))


class Sequential(nn.Sequential):
    """`torch.nn.Sequential` that runs neighbouring ops as one, and carries extra inputs and outputs.

    Any other module may be mixed in. It runs by itself, as does an op that has hooks. `repr` lists the fused groups.
    """

    def __init__(self, *modules: Any) -> None:
        named = len(modules) == 1 and isinstance(modules[0], Mapping)
        super().__init__(*([OrderedDict(modules[0])] if named else modules))

    def __add__(self, other: Iterable[nn.Module]) -> "Sequential":
        return Sequential(*self, *other)

    def __mul__(self, count: int) -> "Sequential":
        return Sequential(*super().__mul__(count))

    def _spelled(self) -> tuple[list[str], list[Any], str]:
        """The keys of the ops that run, those ops, and their word."""
        keys = [key for key, op in self._modules.items() if not does_nothing(op)]
        ops = [self._modules[key] for key in keys]
        return keys, ops, "".join([letter_of(op) for op in ops])

    def forward(self, input: Tensor | QuantizedTensor, *extra_inputs: Tensor, **unsupported: object) -> Any:
        """Takes the extra inputs of each `AddExtraInput` and `GroupedLinear`, in their order.

        Returns the output, then one for each `MakeExtraOutput`.
        """
        refuse_unless_default("Sequential", unsupported, {"op_kwargs": None})
        _, ops, word = self._spelled()
        takers = [op for op in ops for _ in range(_extra_input_count(op))]
        if len(extra_inputs) != len(takers):
            raise ValueError(
                f"expected {len(takers)} extra inputs, for AddExtraInput and GroupedLinear, got {len(extra_inputs)}"
            )
        for taker, extra in zip(takers, extra_inputs, strict=True):
            if isinstance(taker, AddExtraInput):
                check_float_tensor("an extra input", extra)
        x, inputs = input, list(extra_inputs)
        outputs: list[Any] = []
        for pattern, start, end in groups_of(word):
            x = run_group(pattern, word[start:end], ops[start:end], x, inputs, outputs)
        return (x, *outputs) if outputs else x

    def extra_repr(self) -> str:
        keys, ops, word = self._spelled()
        names = [f"{type(op).__name__}[{key}]" for key, op in zip(keys, ops, strict=True)]
        groups = [names[start:end] for _, start, end in groups_of(word)]
        return "\n".join("fused: " + " + ".join(group) for group in groups if len(group) > 1)
