"""`monitor`: how well each tensor fits its FP8 format.

A dispatch mode runs each casting op once more for its high-precision values, and compares the two results. The GEMM
that reads the FP8 data then tells which module and which operand it was.
"""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from te_norms.modules.base import FP8Module
from te_norms.modules.binding import fp8_modules
from te_norms.modules.conversion.converted_experts import ConvertedExperts
from te_norms.modules.tools.inspection import Run, table, wrapped_runs
from te_norms.modules.tools.tallies import Tally, of_groups, of_matrix, of_weights
from te_norms.quantization.groups import Groups
from te_norms.quantization.outputs import Outputs, Request
from te_norms.quantization.tensor import QuantizedTensor
from te_norms.runtime.device import holds_data
from te_norms.runtime.internals import DispatchMode, argument_names, current_node
from te_norms.runtime.options import decode, encode

_INNER_GRADIENT_OPS = ("activation_backward", "grouped_activation_backward")  # they cast the first of two layers'
_CASTING_OPS = (
    *("cast", "cast_joined", "cast_groups", "cast_stack", "norm_forward", "heads_backward"),
    *("activation_forward", "grouped_activation_forward", *_INNER_GRADIENT_OPS),
)
_GEMM_OPS = ("fp8_matmul", "fp8_matmul_parts", "fp8_matmul_by_rows", "fp8_matmul_by_depth")


class TensorStats(NamedTuple):
    amax: float
    clipped: float  # the share of all elements that lay beyond the format's range, after scaling
    flushed: float  # the share of all elements that were not zero and became zero


@dataclasses.dataclass
class _Cast:
    op: str
    tally: Tally
    counted_for: set[str] = dataclasses.field(default_factory=set)  # a gradient is read by two GEMMs


@dataclasses.dataclass
class _Scope:
    """One forward of a module, and its backward."""

    layer_names: list[list[str]]
    transposed: bool  # its experts' weights are stored as (inputs, outputs)
    gemms_run: int = 0


def _name_of(op: Any) -> str:
    return op.name().removeprefix("te_norms::")


def _own_layer_names(name: str, module: FP8Module) -> list[list[str]]:
    if isinstance(module, ConvertedExperts):
        return [[f"{name}.{weight}"] for weight, _ in module._plan.layers]
    return [[name]] if module._scaling.gemms == 1 else [[f"{name}.fc1"], [f"{name}.fc2"]]


def _high_precision(op: Any, arguments: dict[str, Any], request: Request) -> Tensor:
    changes = {"request": encode(Request(request.dtype, dense=True)), "scale": None, "with_amax": False}
    if "rebuild" in arguments:
        changes |= {"rebuild": encode(Request(request.dtype)), "rebuild_scale": None}
    return op(*(arguments | changes).values())[0]


class _Watcher(DispatchMode):
    def __init__(self, tallies: dict[str, Tally]) -> None:
        super().__init__()
        self.tallies = tallies
        self.casts = WeakIdKeyDictionary()  # by the storage of their FP8 data
        self.scope: _Scope | None = None
        self.names: dict[nn.Module, str] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        if op.namespace == "te_norms":
            name = _name_of(op)
            arguments = dict(zip(argument_names(op), args, strict=True))
            if name in _CASTING_OPS:
                self._saw_cast(op, arguments, Outputs(*results[: len(Outputs._fields)]))
            elif name in _GEMM_OPS:
                self._saw_gemm(
                    name, arguments["a"], arguments["b"][0] if name == "fp8_matmul_parts" else arguments["b"]
                )
        return results

    def _saw_cast(self, op: Any, arguments: dict[str, Any], out: Outputs) -> None:
        name, request = _name_of(op), decode(arguments["request"])
        parts = [data for data in (out.data, out.data_t) if data is not None and holds_data(data)]
        if name == "cast_stack":  # forward reads either direction, by how the weights are stored
            for data in parts if arguments["parts"][0].itemsize > 1 else ():  # stored codes are only moved
                tally = of_weights(arguments["parts"], out, request, data is out.data_t)
                self.casts[data.untyped_storage()] = _Cast(name, tally)
        elif parts:
            values = _high_precision(op, arguments, request) if out.dense is None else out.dense
            if "groups" in arguments:
                cast = _Cast(name, of_groups(values, out, request.spec, Groups(*arguments["groups"])))
            else:
                cast = _Cast(name, of_matrix(values, out, request.spec))
            for data in parts:
                self.casts[data.untyped_storage()] = cast

    def _saw_gemm(self, op: str, a: Tensor, b: Tensor) -> None:
        left, right, scope = self.casts.get(a.untyped_storage()), self.casts.get(b.untyped_storage()), self.scope
        if scope is not None:
            for layer in scope.layer_names[scope.gemms_run]:
                self._count(layer, "input", left)
                self._count(layer, "weight", right)
            scope.gemms_run += 1
            return
        node: Any = current_node()
        if node is None or (scope := node.metadata.get(id(self))) is None:
            return
        # The backward GEMMs have the gradient on the left, but for that of a transposed weight.
        gradient = right if scope.transposed and op == "fp8_matmul_by_depth" else left
        if gradient is not None:
            for layer in scope.layer_names[0 if gradient.op in _INNER_GRADIENT_OPS else -1]:
                self._count(layer, "gradient", gradient)

    def _count(self, layer: str, role: str, cast: _Cast | None) -> None:
        name = f"{layer}.{role}".lstrip(".")
        if cast is not None and name not in cast.counted_for:
            cast.counted_for.add(name)
            self.tallies[name] = self.tallies[name].plus(cast.tally) if name in self.tallies else cast.tally

    def scoped(self, name: str, module: FP8Module) -> Run:
        """The module's `_run`, telling this watcher whose GEMMs are running, now and in backward."""
        run, self.names[module] = module._run, name
        own, grouping = _own_layer_names(name, module), module._structure.grouping

        def scoped_run(*args: Any, **kwargs: Any) -> Any:
            owners = kwargs.get("owners", ())
            layer_names = [[self.names[each] for each in layer if each in self.names] for layer in owners] or own
            scope = self.scope = _Scope(layer_names, grouping is not None and grouping.transposed)
            try:
                results = run(*args, **kwargs)
            finally:
                self.scope = None
            out = results.output
            node: Any = out._anchor.grad_fn if isinstance(out, QuantizedTensor) else out.grad_fn
            if node is not None:
                block = node.next_functions[0][0] if isinstance(out, QuantizedTensor) else node
                block.metadata[id(self)] = scope
            return results

        return scoped_run


class Monitor:
    """Records while it is entered, and adds up over all the times that it is."""

    def __init__(self, model: nn.Module) -> None:
        if not fp8_modules(model):
            raise ValueError(f"{type(model).__name__} has no te_norms module with a GEMM: convert it first")
        self._model = model
        self._tallies: dict[str, Tally] = {}
        self._watcher = _Watcher(self._tallies)
        self._exit: contextlib.ExitStack | None = None

    def __enter__(self) -> "Monitor":
        with contextlib.ExitStack() as stack:
            stack.enter_context(wrapped_runs(self._model, self._watcher.scoped))
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # a graph would hide the modules
            stack.enter_context(self._watcher)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        assert self._exit is not None
        self._exit.close()

    def reset(self) -> None:
        self._tallies.clear()

    def stats(self) -> dict[str, TensorStats]:
        """By names such as `layers.0.mlp.down_proj.input`; the other roles are `weight` and `gradient`."""
        return {
            name: TensorStats(tally.amax.item(), *(count / max(tally.elements, 1) for count in tally.counts.tolist()))
            for name, tally in self._tallies.items()
        }

    def as_dict(self, prefix: str = "fp8/") -> dict[str, float]:
        """Plain values for a logger, by keys such as `fp8/layers.0.mlp.down_proj.input/amax`."""
        stats = self.stats().items()
        return {f"{prefix}{name}/{field}": value for name, row in stats for field, value in row._asdict().items()}

    def __repr__(self) -> str:
        if not self._tallies:
            return "No FP8 GEMM has been seen: run the model under a recipe, inside `with te_norms.monitor(model):`."
        rows = [(name, f"{s.amax:.4g}", f"{s.clipped:.3%}", f"{s.flushed:.3%}") for name, s in self.stats().items()]
        return table(("tensor", "amax", "clipped", "flushed"), rows)


def monitor(model: nn.Module) -> Monitor:
    """A context that records the amax of each FP8 operand in `model`, and the shares clipped and flushed to zero.

    Gradients are recorded if backward runs inside it too. It changes no result, and outside it nothing of it runs.
    """
    return Monitor(model)
