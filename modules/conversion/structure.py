"""Reads an MLP, or a layer of two residual branches, from a trace. Every step of the trace must have its place."""

from typing import Any, NamedTuple

from torch import nn

from te_norms.modules.conversion.fallback import value_at
from te_norms.modules.conversion.families import ACTIVATION_CLASSES, GELUS, LINEARS, qualified_name
from te_norms.modules.conversion.plans import Branch, Child, Dropout, Mlp, Scale, Step
from te_norms.modules.conversion.stand_ins import Unrecognised
from te_norms.modules.conversion.swap import described_class
from te_norms.modules.conversion.symbols import Symbol, Trace


def base_layer(module: Any) -> Any:
    """What PEFT's wrappers hold."""
    while "base_layer" in module._modules:
        module = module._modules["base_layer"]
    return module


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or qualified_name(described_class(module)) in LINEARS


def has_matrix(module: nn.Module) -> bool:
    return any(parameter.dim() > 1 for parameter in module.parameters())


def require(condition: object) -> None:
    if not condition:
        raise Unrecognised("it is built in another way")


class Structure(NamedTuple):
    """The first fields of a `LayerPlan`."""

    attention: Branch
    mlp: Branch
    parallel: tuple[int, ...] | None
    shares_norm: bool


class Reader:
    """Walks back from a trace's result."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.seen = trace, {trace.input}

    def _inputs(self, y: Symbol, op: str) -> tuple[Symbol, ...]:
        require(y.op == op)
        self.seen.add(y)
        return y.inputs

    def _called(self, y: Symbol) -> Any:
        return value_at(self.trace.module, y.detail) if y.op == "call" else None

    def _is_product(self, y: Symbol) -> bool:
        return y.op == "call" and is_linear(base_layer(self._called(y)))

    def _steps(self, y: Symbol) -> tuple[Symbol, tuple[Step, ...]]:
        """What `y` was made from by steps with no matrix, and those steps."""
        steps: tuple[Step, ...] = ()
        while y.op in ("scale", "dropout") or (y.op == "call" and not has_matrix(self._called(y))):
            kind: Any = {"scale": Scale, "dropout": Dropout, "call": Child}[y.op]
            steps, (y,) = (kind(y.detail), *steps), self._inputs(y, y.op)
        return y, steps

    def _activation(self, y: Symbol) -> tuple[Symbol, tuple[Any, ...]]:
        """Its input, and its three fields of an `Mlp`."""
        if y.op == "function":
            return self._inputs(y, "function")[0], (y.detail, None, None)
        (x,), module = self._inputs(y, "call"), self._called(y)
        require(not has_matrix(module))
        function = ACTIVATION_CLASSES.get(qualified_name(described_class(module)))
        if described_class(module) is nn.GELU:
            function = GELUS[self.trace.read((*y.detail, "approximate"))]
        return x, (function, y.detail, type(module))

    def mlp(self, y: Symbol) -> tuple[Symbol, Mlp]:
        """The input and the plan of the MLP that gave `y`."""
        output, after = self._steps(y)
        require(self._is_product(output))
        (hidden,) = self._inputs(output, "call")
        gated, ups = hidden.op == "mul", []
        if gated:
            hidden, *ups = sorted(self._inputs(hidden, "mul"), key=lambda x: x.op == "half" or self._is_product(x))
        gate, activation = self._activation(hidden)
        products = [gate, *ups]
        if gate.op == "half":
            require([half.detail for half in products] == [0, 1])
            products = list({self._inputs(half, "half")[0] for half in products})
            require(len(products) == 1)
        require(all(map(self._is_product, products)))
        (x,) = {self._inputs(product, "call")[0] for product in products}
        inputs = tuple(product.detail for product in products)
        return x, Mlp(inputs, gated, activation[0], activation[1], activation[2], output.detail, after)

    def _branch(self, y: Symbol, stream: Symbol) -> tuple[Branch, Symbol, Symbol]:
        """Also gives the call of its body, and that call's input."""
        body, after = self._steps(y)
        if unpacks := body.op == "item":
            require(body.detail == 0)
            (body,) = body.inputs
        if self._is_product(body):
            x, mlp = self.mlp(body)
            require(mlp.function and not unpacks)
            branch = Branch(None, None, False, after, mlp)
        else:
            (x,), branch = self._inputs(body, "call"), Branch(None, body.detail, unpacks, after)
        if x is not stream:
            require(self._inputs(x, "call")[0] is stream and not has_matrix(self._called(x)))
            branch = branch._replace(norm=x.detail)
        return branch, body, x

    def layer(self, y: Symbol) -> tuple[Structure, Symbol]:
        """Also gives the call of attention."""
        position = {symbol: index for index, symbol in enumerate(self.trace.symbols)}
        x = self.trace.input
        inner, last = sorted(self._inputs(y, "add"), key=lambda term: term.op != "add")
        terms = [*self._inputs(inner, "add"), last]
        ordered = sorted(terms, key=lambda term: position[term.inputs[0] if term.op == "item" else term])
        start, first, second = ordered
        require(start is x)
        sequential = second is last and _depends(second, inner)
        attention, attended, normed = self._branch(first, x)
        mlp, _, mlp_input = self._branch(second, inner if sequential else x)
        require(attention.body is not None)
        # Random numbers are drawn in the order of the calls.
        drawing = [s for s in self.trace.symbols if s.op in ("call", "dropout") and s is not mlp_input]
        in_first = [_depends(first, symbol) for symbol in drawing]
        require(in_first == sorted(in_first, reverse=True))
        parallel = None if sequential else tuple([t is term for t in ordered].index(True) for term in terms)
        return Structure(attention, mlp, parallel, mlp_input is normed and normed is not x), attended

    def finish(self, attended: Symbol | None = None) -> None:
        require(all(symbol in self.seen for symbol in self.trace.symbols))
        require(all(call is attended for call in self.trace.arguments))


def _depends(y: Symbol, x: Symbol) -> bool:
    return y is x or any(_depends(source, x) for source in y.inputs)
