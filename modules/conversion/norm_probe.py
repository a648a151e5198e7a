"""Finds out whether a module is a norm, and how it rounds, from small CPU tensors and random parameters."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from te_norms.modules.conversion.families import NORMS, NormStyle, qualified_name
from te_norms.modules.conversion.stand_ins import Probes, Reads, Unrecognised, Watcher
from te_norms.modules.conversion.swap import described_class, unsharded_class

_TORCH_NORMS = ("layer_norm", "rms_norm")
# No sample of values could rule out a clamp, a collective or a branch on the data, so only these may be called.
_SMOOTH = frozenset(
    "add sub rsub mul div truediv rdiv rtruediv radd rmul neg pow square sqrt rsqrt reciprocal mean sum var var_mean "
    "norm to type type_as float contiguous view reshape unsqueeze get size dim is_floating_point promote_types "
    "set_autocast_enabled".split()
)
_FP32, _BF16, _FP16 = torch.float32, torch.bfloat16, torch.float16
_DTYPES = ((_BF16, _BF16), (_FP16, _FP16), (_BF16, _FP32), (_FP32, _BF16))  # of the input and of the parameters


class _OnlyArithmetic(TorchFunctionMode):
    def __init__(self, widen: bool) -> None:
        super().__init__()
        self.widen = widen  # runs torch's norms in fp32, as autocast does on a GPU

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__.strip("_"), kwargs or {}
        if name not in _SMOOTH and name not in _TORCH_NORMS:
            raise Unrecognised(f"it calls {name}")
        if self.widen and name in _TORCH_NORMS:
            args, kwargs = map(_widened, args), {key: _widened(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value


def _described(style: NormStyle, eps: float, x: Tensor, parameters: dict[Any, Tensor]) -> Tensor:
    y = x.float() - x.float().mean(-1, keepdim=True) if style.centered else x.float()
    y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    dtype = x.dtype
    if style.weight is not None:
        weight = parameters[style.weight]
        if style.casting_mode == "llama":
            y, dtype = y.to(dtype).float(), torch.promote_types(dtype, weight.dtype)
        y = y * (weight.float() + style.weight_offset)
    return (y if style.bias is None else y + parameters[style.bias].float()).to(dtype)


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.dtype != expected.dtype or actual.shape != expected.shape:
        return False
    if actual.dtype != _FP32:  # another order of summing changes a few values, and another rounding a quarter
        return bool((actual != expected).float().mean() < 0.02)
    # Likewise, a few values that were rounded on their way may be a step off.
    wrong = ~((actual - expected).abs() <= 2e-5 * expected.abs().amax(-1, keepdim=True))
    return bool(wrong.float().mean() < 0.002)


class _Trial:
    """A module's forward at one width."""

    def __init__(self, module: nn.Module, reads: Reads, width: int) -> None:
        self.watcher, generator = Watcher(module, reads), torch.Generator().manual_seed(0)
        rows = 6 * max(4, 512 // width)
        self.noise = torch.randn(rows, width, generator=generator, dtype=_FP32) + 0.5
        self.x = self.noise * torch.logspace(-7, 3, rows, dtype=_FP32)[:, None]  # some rows are as small as any eps
        names = [name for name, _ in module.named_parameters()]
        self.parameters = {name: torch.randn(width, generator=generator, dtype=_FP32) for name in names}

    def run(self, x: Tensor, attributes: dict[str, Any], widen: bool = False) -> Tensor:
        with _OnlyArithmetic(widen):
            return self.watcher.run((), {"training": True} | attributes, x)

    def accepts(self, x: Tensor, attributes: dict[str, Any]) -> bool:
        try:
            self.run(x, attributes)
        except (RuntimeError, ValueError, AssertionError):
            return False
        return True

    def rounds_like(self, style: NormStyle, eps: float) -> bool:
        for (x_dtype, dtype), autocast in itertools.product(((_FP32, _FP32), *_DTYPES), (False, True)):
            x, parameters = self.noise.to(x_dtype), {name: p.to(dtype) for name, p in self.parameters.items()}
            expected = _described(style, eps, x, parameters)
            with torch.autocast("cpu", _BF16, enabled=autocast):
                refused = x_dtype != dtype and not self.accepts(x, parameters)
                if not refused and not _agree(self.run(x, parameters), expected):
                    return False
        return True

    def computes(self, style: NormStyle, eps: float, attributes: dict[str, Any]) -> bool:
        """In fp32, with gradients, at three ranks, in training and out of it."""
        width = self.x.shape[1]
        for shape, training in itertools.product(((-1, width), (2, -1, width), (2, 3, -1, width)), (True, False)):
            x = self.x.view(shape).clone().requires_grad_()
            parameters = {name: p.clone().requires_grad_() for name, p in self.parameters.items()}
            results = (
                self.run(x, parameters | attributes | {"training": training}),
                _described(style, eps, x, parameters),
            )
            if not _agree(*results):
                return False
            dy = self.noise.flip(0).view(shape)
            actual, expected = (torch.autograd.grad(y, (x, *parameters.values()), dy) for y in results)
            if not all(map(_agree, actual, expected)):
                return False
        return True


def _candidates(module: nn.Module, reads: Reads) -> Iterator[tuple[NormStyle, float]]:
    constants = inspect.unwrap(described_class(module).forward).__code__.co_consts
    epsilons: list[tuple[Any, Any]] = [(path[0], value) for path, value in reads.items() if len(path) == 1]
    epsilons += [(value, value) for value in (*reads.values(), *constants)]
    names = [name for name, _ in module.named_parameters()]
    for (eps, value), order, centered in itertools.product(epsilons, itertools.permutations(names), (False, True)):
        weight, bias = (*order, None, None)[:2]
        if isinstance(value, float) and 0 < value < 1 and (centered or bias is None):
            for offset, mode in ((0.0, "fp32"), (0.0, "llama"), (1.0, "fp32")):
                yield NormStyle(centered, eps, offset, mode, weight, bias), value


def _probe(module: nn.Module, reads: Reads) -> NormStyle | None:
    sizes = [parameter.shape[0] for parameter in module.parameters()]
    if not sizes and hasattr(module, "normalized_shape"):
        sizes = [Watcher(module, reads).get(("normalized_shape",))[-1]]
    trials = [_Trial(module, reads, width) for width in sizes[:1] or (96, 1000)]
    first = trials[0]
    first.run(first.x, first.parameters)  # shows which attributes it reads
    if sizes and first.accepts(first.x.repeat(1, 2), first.parameters):
        return None  # it works on groups
    for style, eps in list(_candidates(module, reads)):
        if not all(trial.computes(style, eps, {}) and trial.rounds_like(style, eps) for trial in trials):
            continue
        if isinstance(style.eps, str) and not first.computes(style, 0.3, {style.eps: 0.3}):
            continue
        halves = {name: parameter.to(_BF16) for name, parameter in first.parameters.items()}
        widens = first.run(first.noise.to(_BF16), halves, widen=True).dtype == _FP32
        flags = tuple((path, value) for path, value in reads.items() if path != (style.eps,))
        return style._replace(widens=widens, flags=flags)
    return None


def takes_one_input(module: nn.Module) -> bool:
    _, *parameters = inspect.signature(unsharded_class(module).forward).parameters.values()
    return len(parameters) == 1 and parameters[0].kind is parameters[0].POSITIONAL_OR_KEYWORD


def may_be_norm(module: nn.Module) -> bool:
    """Whether it is worth a probe. A module with no parameter could be anything, so there the name is a first sieve."""
    if module._modules:
        return False
    shapes = [parameter.shape for parameter in module.parameters()]
    if not shapes:
        return "Norm" in described_class(module).__name__
    return len(shapes) <= 2 and len(set(shapes)) == 1 and len(shapes[0]) == 1 and shapes[0][0] > 1


def norm_style(module: nn.Module, probes: Probes) -> NormStyle | None:
    if style := NORMS.get(qualified_name(described_class(module))):
        return style
    return probes.ask(_probe, module) if may_be_norm(module) and takes_one_input(module) else None
