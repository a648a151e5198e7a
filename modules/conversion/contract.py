"""Learns what a layer or an MLP computes, takes and returns, by tracing its forward in each way that it can be called.

A class's name and children prove little: transformers 4 and 5 return different things from the same class.
"""

import inspect
from typing import Any, NamedTuple

from torch import nn

from te_norms.modules.conversion.attention_probe import attention_plan
from te_norms.modules.conversion.fallback import value_at
from te_norms.modules.conversion.families import Path
from te_norms.modules.conversion.norm_probe import may_be_norm, takes_one_input
from te_norms.modules.conversion.ownership import has_foreign_decorator, renamed_keywords
from te_norms.modules.conversion.plans import WEIGHTS_FLAG, Branch, Contract, LayerPlan, Mlp, Readers
from te_norms.modules.conversion.readers import readers_of
from te_norms.modules.conversion.stand_ins import Probes, Reads
from te_norms.modules.conversion.structure import Reader, Structure, base_layer, has_matrix, is_linear, require
from te_norms.modules.conversion.swap import described_class, unsharded_class
from te_norms.modules.conversion.symbols import Opaque, Symbol, Trace

_ANY_OTHER = "any_other_keyword"


def _linear_children(module: nn.Module) -> int:
    return sum(is_linear(base_layer(child)) for child in module.children())


def _may_trace(module: nn.Module) -> bool:
    """torch's containers can change their children, and its own layers have fast paths."""
    cls = described_class(module)
    home = str(getattr(cls.forward, "__module__", "torch."))
    return not home.startswith(("torch.", "te_norms.")) and not has_foreign_decorator(cls)


def _probe_mlp(module: nn.Module, reads: Reads) -> Mlp:
    plans = []
    for training in (True, False):
        trace = Trace(module, reads, training)
        reader = Reader(trace)
        x, plan = reader.mlp(trace.run((), (trace.input,), {}))
        reader.finish()
        plans.append(plan)
        require(x is trace.input and repr(plan) == repr(plans[0]))
    return plans[0]._replace(flags=tuple(reads.items()))


def mlp_plan(module: nn.Module, probes: Probes) -> Mlp | None:
    worth_it = _linear_children(module) in (2, 3) and _may_trace(module) and takes_one_input(module)
    return probes.ask(_probe_mlp, module) if worth_it else None


class _Run(NamedTuple):
    structure: Structure
    args: tuple[Any, ...]  # what attention got, with `...` for its input
    kwargs: dict[str, Any]
    returned: int | None  # the length of the result, if that is a tuple


def _run(trace: Trace, given: dict[str, Any]) -> _Run:
    result, reader = trace.run((), (trace.input,), given), Reader(trace)
    output, *others = result if type(result) is tuple else (result,)
    structure, attended = reader.layer(output)
    reader.finish(attended)
    require(all(other.op == "item" and other.detail == 1 and other.inputs[0] is attended for other in others))
    args, kwargs = trace.arguments.get(attended, (attended.inputs, {}))
    args = tuple(... if type(value) is Symbol else value for value in args)
    kwargs = {name: ... if type(value) is Symbol else value for name, value in kwargs.items()}
    return _Run(structure, args, kwargs, len(result) if type(result) is tuple else None)


def attention_arguments(contract: Contract, x: Any, given: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """What attention is called with. `given` has every argument of the layer but the stream."""
    args = [given[name] for name in contract.positional]
    kwargs = {keyword: given[name] for keyword, name in contract.keywords}
    if contract.passes_others and len(given) >= len(contract.names):
        kwargs.update({name: value for name, value in given.items() if name not in contract.names})
    if contract.stream_keyword is None:
        return [x, *args], kwargs
    return args, {contract.stream_keyword: x, **kwargs}


class _LayerProbe:
    def __init__(self, layer: nn.Module, reads: Reads, inlined: tuple[Path, ...]) -> None:
        self.layer, self.reads, self.inlined = layer, reads, inlined
        _, stream, *parameters = inspect.signature(described_class(layer).forward).parameters.values()
        named = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
        require(all(p.kind is p.POSITIONAL_OR_KEYWORD for p in (stream, *named)))
        self.names, self.takes_others = (stream.name, *(p.name for p in named)), named != parameters
        self.defaults = {p.name: p.default for p in named if p.default is not p.empty}
        self.required = {p.name: Opaque(p.name) for p in named if p.default is p.empty}
        self.plain = self.run(self.required)

    def run(self, given: dict[str, Any], training: bool = True, tuples: bool = False) -> _Run:
        trace = Trace(self.layer, self.reads, training, self.inlined)
        trace.calls_give_tuples = tuples
        return _run(trace, given)

    def check_tuples(self) -> None:
        """A forward that asks whether a child gave a tuple may only take its first item."""
        runs = self.plain, self.run(self.required, tuples=True)
        branches = [[branch._replace(unpacks=True) for branch in run.structure[:2]] for run in runs]
        require(repr(branches[0]) == repr(branches[1]) and runs[0].returned == runs[1].returned)

    def _run_alike(self, given: dict[str, Any], training: bool = True) -> _Run | None:
        """`None` unless it computes what the plainest call does."""
        try:
            run = self.run(given, training)
        except Exception:
            return None
        returned = self.plain.returned and 1 + (given.get(WEIGHTS_FLAG, self.defaults.get(WEIGHTS_FLAG)) is True)
        # As tuples, `Scale(0.1)` and `Dropout(0.1)` are equal.
        return run if repr(run.structure) == repr(self.plain.structure) and run.returned == returned else None

    def _follows(self, contract: Contract, given: dict[str, Any], training: bool = True) -> bool:
        if (run := self._run_alike(given, training)) is None:
            return False
        args, kwargs = attention_arguments(contract, ..., self.defaults | given)
        ours, theirs = (dict(enumerate(args)) | kwargs), (dict(enumerate(run.args)) | run.kwargs)
        return ours.keys() == theirs.keys() and all(ours[key] is theirs[key] for key in ours)

    def _hidden_keywords(self) -> list[str]:
        """The names that the forward, or a decorator of it, might look up in `**kwargs`."""
        cls = described_class(self.layer)
        constants = inspect.unwrap(cls.forward).__code__.co_consts
        names = [*renamed_keywords(cls), *(c for c in constants if isinstance(c, str) and c.isidentifier())]
        return [name for name in dict.fromkeys(names) if name not in self.names] if self.takes_others else []

    def contract(self) -> Contract:
        values: dict[str, Any] = {name: True if name == WEIGHTS_FLAG else Opaque(name) for name in self.defaults}
        free = {name: value for name, value in values.items() if self._run_alike(self.required | {name: value})}
        given = self.required | free | ({_ANY_OTHER: Opaque(_ANY_OTHER)} if self.takes_others else {})
        run, names = self.run(given), {id(value): name for name, value in given.items()}

        def source(keyword: str, value: Any) -> str:
            """An argument that only the layer's own forward takes has its default here, and goes by its own name."""
            return names.get(id(value), keyword)

        stream_keyword = next((keyword for keyword, value in run.kwargs.items() if value is ...), None)
        passed = {k: value for k, value in run.kwargs.items() if k not in (stream_keyword, _ANY_OTHER)}
        contract = Contract(
            self.names, self.defaults, self.takes_others, stream_keyword,
            tuple(names[id(value)] for value in run.args[1:]), tuple((k, source(k, v)) for k, v in passed.items()),
            _ANY_OTHER in run.kwargs, (), self.plain.returned is not None,
        )  # fmt: skip
        for training in (True, False):
            require(self._follows(contract, given, training) and self._follows(contract, self.required, training))
        for name in self.names[1:]:
            require(self._follows(contract, given | {name: None}))
            require(name not in free or self._follows(contract, self.required | {name: free[name]}))
        hidden = [k for k in self._hidden_keywords() if not self._follows(contract, self.required | {k: Opaque(k)})]
        return contract._replace(stock_arguments=(*(name for name in values if name not in free), *hidden))


def _probe_layer(layer: nn.Module, reads: Reads) -> LayerPlan:
    # ViT in transformers 4 has fc1 and the activation in one child, and fc2 and the add in another.
    halves = [(name, child) for name, child in layer.named_children() if _linear_children(child) == 1]
    halves = [(name, child) for name, child in halves if _may_trace(child)]
    inlined = tuple(((name,), unsharded_class(child)) for name, child in halves) if len(halves) == 2 else ()
    probe = _LayerProbe(layer, reads, tuple(path for path, _ in inlined))
    probe.check_tuples()
    contract = probe.contract()
    plan = LayerPlan(*probe.plain.structure, inlined, contract, tuple(reads.items()))
    used = {path[0] for branch in (plan.attention, plan.mlp) for path in _matrices(branch)}
    require(all(name in used for name, child in layer.named_children() if has_matrix(child)))
    return plan


def _matrices(branch: Branch) -> tuple[Any, ...]:
    return (branch.body,) if branch.mlp is None else (*branch.mlp.inputs, branch.mlp.output)


def may_be_layer(module: nn.Module) -> bool:
    children = list(module.children())
    bodies = [child for child in children if has_matrix(child)]
    is_stack = any(isinstance(child, (nn.ModuleList, nn.Embedding)) for child in bodies)
    return len(bodies) >= 2 and not is_stack and any(map(may_be_norm, children)) and not all(map(is_linear, bodies))


def _with_readers(layer: nn.Module, branch: Branch, probes: Probes) -> Branch:
    if branch.body is None:
        assert branch.mlp is not None
        return branch._replace(readers=Readers(branch.mlp.inputs, True))
    body = value_at(layer, branch.body)
    if (mlp := mlp_plan(body, probes)) is not None and not mlp.flags:
        return branch._replace(readers=Readers(mlp.inputs, True, unsharded_class(body)))
    return branch._replace(readers=readers_of(body))


def layer_plan(layer: nn.Module, probes: Probes) -> LayerPlan | None:
    if not (may_be_layer(layer) and _may_trace(layer)) or (plan := probes.ask(_probe_layer, layer)) is None:
        return None
    attention, mlp = (_with_readers(layer, branch, probes) for branch in (plan.attention, plan.mlp))
    if plan.shares_norm:
        attention = attention._replace(readers=attention.readers._replace(exclusive=False))
    keyword = plan.contract.stream_keyword
    if keyword not in (None, _input_name(value_at(layer, attention.body or ()))):
        attention = attention._replace(readers=Readers())
    elif not plan.shares_norm:
        attention = attention._replace(inside=attention_plan(value_at(layer, attention.body or ()), probes))
    return plan._replace(attention=attention, mlp=mlp)


def _input_name(module: nn.Module) -> str:
    return list(inspect.signature(described_class(module).forward).parameters)[1]
