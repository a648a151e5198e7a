"""Finds out whether a transformers attention module is projections, a QK-norm, RoPE and a call of its backend.

Its forward runs with random tensors for its children's results, and a backend and a cache that note what they get.
"""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from te_norms.modules.conversion.fallback import value_at
from te_norms.modules.conversion.families import Path
from te_norms.modules.conversion.ownership import forward_owner, has_foreign_decorator
from te_norms.modules.conversion.plans import CACHE_ARGUMENTS, MASK, TABLES, Attention
from te_norms.modules.conversion.stand_ins import Probes, Reads, Unrecognised, Watcher
from te_norms.modules.conversion.structure import base_layer, is_linear, require
from te_norms.modules.conversion.swap import described_class, unsharded_class
from te_norms.rope import torch_path
from te_norms.rope.types import MAX_HEAD_WIDTH, Heads, HeadTensors

_BACKEND, _ANY_OTHER = "te_norms_probe", "any_other_keyword"
_TOKENS, _EPS = (2, 3), 1e-3
_LARGE = 1e3  # shows a clamp


class _WithOwnBackend(Watcher):
    def get(self, path: Path) -> Any:
        if path == ("_kernel_funcs",):  # the rotation's wrapper, where the `kernels` package is installed
            return value_at(self.root, path)
        return _BACKEND if path == ("config", "_attn_implementation") else super().get(path)


class _Cache:
    def update(self, key: Tensor, value: Tensor, index: int, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        self.given, self.index, self.returned = (key, value), index, (key.flip(2), value.flip(2))
        return self.returned


class _Seen(NamedTuple):
    linears: tuple[Path, ...]  # in the order of their calls; the last is the output's
    norms: tuple[Path, ...]
    projected: Tensor
    heads: tuple[Tensor, ...]  # (batch, heads, length, width)
    keywords: dict[str, Any]  # the backend's


class _Run:
    """One forward. A child's random result depends on the order of the calls alone."""

    def __init__(self, module: nn.Module, reads: Reads, backends: Any) -> None:
        self.watcher, self.backends = _WithOwnBackend(module, reads, self._call_child), backends
        self.generator, self.x = torch.Generator().manual_seed(0), torch.zeros(*_TOKENS, 8)
        self.results: dict[Path, Tensor] = {}
        self.norms: list[Path] = []
        self.attended: Tensor | None = None

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def _call_child(self, path: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        (x,), child = args, base_layer(value_at(self.watcher.root, path))
        require(not kwargs and len(path) == 1 and path not in self.results and path not in self.norms)
        if not is_linear(child):
            self.norms.append(path)
            return torch.rms_norm(x, x.shape[-1:], _norm_weight(len(self.norms), x.shape[-1]), _EPS)
        require(x is self.x if self.attended is None else torch.equal(x, self.attended.flatten(2)))
        self.results[path] = _LARGE * self._random(*_TOKENS, child.out_features)
        return self.results[path].clone()

    def _backend(self, _module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        require(self.attended is None)
        self.heads, self.keywords = (query, key, value), dict(zip([MASK], args, strict=bool(args)), **kwargs)
        self.attended, self.weights = _LARGE * self._random(*query.transpose(1, 2).shape), object()
        return self.attended.clone(), self.weights

    def __call__(self, given: dict[str, Any], training: bool = True) -> _Seen:
        self.backends[_BACKEND] = self._backend
        try:
            with torch.no_grad():
                out, weights = self.watcher.run((), {"training": training}, self.x, **given)
        finally:
            del self.backends[_BACKEND]
        *projected, last = self.results.values()
        require(weights is self.weights and torch.equal(out, last) and self.keywords.pop(MASK) is given[MASK])
        return _Seen(tuple(self.results), tuple(self.norms), torch.cat(projected, -1), self.heads, self.keywords)


def _norm_weight(which: int, width: int) -> Tensor:
    return torch.linspace(which, -2 * which, width, dtype=torch.float32)


def _tables(lanes: int) -> tuple[Tensor, ...]:
    """Of unrelated values, so that only a rotation that reads every lane as ours does can match."""
    return torch.randn(2, *_TOKENS, lanes, generator=torch.Generator().manual_seed(1), dtype=torch.float32).unbind()


def _computes(heads: Heads, seen: _Seen, tables: tuple[Tensor, ...]) -> bool:
    weights = [_norm_weight(which, heads.width) if seen.norms else None for which in (1, 2)]
    tensors = HeadTensors(weights[0], None, weights[1], None, *[table.flatten(0, 1) for table in tables])
    expected = torch_path.forward(
        heads._replace(norm="RMSNorm" if seen.norms else None, eps=_EPS), seen.projected, tensors
    )
    pairs = zip((actual.transpose(1, 2).flatten(0, 1) for actual in seen.heads), expected, strict=True)
    return all(a.dtype == e.dtype and bool((a - e).abs().max() <= 1e-5 * e.abs().max()) for a, e in pairs)


def _candidates(seen: _Seen, lanes: int) -> Iterator[Heads]:
    (queries, keys, values), width = (tensor.shape[1] for tensor in seen.heads), seen.heads[0].shape[-1]
    layouts = (1,) if seen.linears[2:] else (1, keys)
    for groups, rotary, interleaved, first in itertools.product(layouts, {0, lanes}, (False, True), (True, False)):
        yield Heads(queries, keys, values, width, groups, rotary, interleaved, norm_first=first)


class _Probe:
    def __init__(self, module: nn.Module, reads: Reads) -> None:
        self.module, self.reads = module, reads
        self.forward = inspect.unwrap(described_class(module).forward)
        self.backends = self.forward.__globals__["ALL_ATTENTION_FUNCTIONS"]
        _, _, *parameters = inspect.signature(self.forward).parameters.values()
        self.named = {p.name: p.default for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}
        self.takes_others = any(p.kind is p.VAR_KEYWORD for p in parameters)
        require(len(self.named) + self.takes_others == len(parameters) and MASK in self.named)
        self.width = Watcher(module, reads).get(("head_dim",) if hasattr(module, "head_dim") else ("head_size",))
        self.given: dict[str, Any] = {
            name: None for name, default in self.named.items() if default is inspect.Parameter.empty
        }
        self.given |= {MASK: object()} | ({TABLES: _tables(self.width)} if TABLES in self.named else {})
        self.plain = self.run({})
        self.heads = self._matching(self.plain, self.width * (TABLES in self.named))

    def run(self, changes: dict[str, Any], training: bool = True) -> _Seen:
        return _Run(self.module, self.reads, self.backends)(self.given | changes, training)

    def _matching(self, seen: _Seen, lanes: int) -> Heads:
        for heads in _candidates(seen, lanes):
            if _computes(heads, seen, _tables(lanes) if heads.rotary else ()):
                return heads
        raise Unrecognised("its heads are not those of our kernel")

    def _is_alike(self, seen: _Seen, heads: Any = None) -> bool:
        return seen[:2] == self.plain[:2] and all(map(torch.equal, heads or seen.heads, self.plain.heads))

    def takes_narrower_tables(self) -> bool:
        lanes = self.width // 4 * 2
        try:
            return self._matching(self.run({TABLES: _tables(lanes)}), lanes) == self.heads._replace(rotary=lanes)
        except Exception:
            return False

    def passes_on(self, name: str) -> bool | None:
        """Whether an argument goes to the backend; `None` if it does anything else."""
        value = object()
        try:
            seen = self.run({name: value})
        except Exception:
            return None
        others = {key: option for key, option in seen.keywords.items() if key != name or option is not value}
        is_alike = self._is_alike(seen) and others == {k: v for k, v in self.plain.keywords.items() if k != name}
        return seen.keywords.get(name) is value if is_alike else None

    def updates_cache(self, name: str) -> bool:
        """What it reads for that is no flag: `layer_idx` would give each compiled layer a graph of its own."""
        cache = _Cache()
        try:
            seen = _Run(self.module, {}, self.backends)(self.given | {name: cache})
            read_back = all(map(torch.equal, seen.heads[1:], cache.returned)) and seen.keywords == self.plain.keywords
        except Exception:
            return False
        is_own = cache.index == getattr(self.module, "layer_idx", None)
        return is_own and read_back and self._is_alike(seen, (seen.heads[0], *cache.given))


def _probe(module: nn.Module, reads: Reads) -> Attention:
    probe = _Probe(module, reads)
    plain, evaluating, code = probe.plain, probe.run({}, training=False), probe.forward.__code__
    words = [word for word in code.co_consts if isinstance(word, str) and word.isidentifier()]
    require(len(plain.linears) in (2, 4) and len(plain.norms) in (0, 2) and probe._is_alike(evaluating))
    require(probe.heads.width == probe.width <= MAX_HEAD_WIDTH and "eager_attention_forward" in code.co_names)
    require(not any(word in probe.backends for word in words if word != "eager"))  # no branch for one backend
    options = tuple(tuple(seen.keywords.items()) for seen in (evaluating, plain))
    require(all(value is None or type(value) in (bool, int, float) for _, value in itertools.chain(*options)))

    cache = next((name for name in probe.named if name in CACHE_ARGUMENTS and probe.updates_cache(name)), None)
    others = [name for name in (*probe.named, *words * probe.takes_others) if name not in (MASK, TABLES, cache)]
    passed = {name: probe.passes_on(name) for name in others}
    passes_others = probe.takes_others and probe.passes_on(_ANY_OTHER)
    require(passes_others is not None)
    require(probe.heads.rotary > 0 or TABLES not in probe.named or probe.passes_on(TABLES) is False)
    narrower = probe.heads.rotary > 0 and probe.takes_narrower_tables()
    return Attention(
        plain.linears[:-1], plain.norms, plain.linears[-1], probe.heads, narrower, tuple(probe.named),
        probe.takes_others, cache, tuple(passed.items()), bool(passes_others), options,
        probe.forward.__globals__["eager_attention_forward"], probe.backends, unsharded_class(module),
        tuple(reads.items()),
    )  # fmt: skip


def attention_plan(module: nn.Module, probes: Probes) -> Attention | None:
    cls = described_class(module)
    if cls is not unsharded_class(module) or forward_owner(module) or has_foreign_decorator(cls):
        return None
    return probes.ask(_probe, module)
