"""Finds the linear layers that a module, such as attention, gives its input to.

It reads the forward's source, which shows every branch: no run could, with all of attention's caches and backends.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from torch import nn

from te_norms.modules.conversion.families import Path
from te_norms.modules.conversion.ownership import forward_owner, has_foreign_decorator
from te_norms.modules.conversion.plans import Readers
from te_norms.modules.conversion.structure import base_layer, is_linear
from te_norms.modules.conversion.swap import described_class, unsharded_class
from te_norms.quantization.tensor import QuantizedTensor

_METADATA = [name for name in ("shape", "size", "dim", "ndim", "dtype", "device") if hasattr(QuantizedTensor, name)]
_SEES_ALL_LOCALS = ("locals", "vars", "eval", "exec")


def _child_called(node: ast.AST, me: str, x: ast.Name) -> str | None:
    """The `name` in `self.name(x, ...)`."""
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr=name), args=[first, *_]):
            return name if owner == me and first is x else None
    return None


@functools.cache
def _uses(forward: Callable[..., Any]) -> tuple[tuple[str, ...], bool]:
    """The children that are called with the forward's input, and whether nothing else reads its values."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(forward))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return (), False
    if not isinstance(function, ast.FunctionDef) or len(function.args.args) < 2:
        return (), False
    me, name = (argument.arg for argument in function.args.args[:2])
    children, exclusive = [], True
    for statement in function.body:
        pairs = [(parent, node) for parent in ast.walk(statement) for node in ast.iter_child_nodes(parent)]
        names = [(parent, node) for parent, node in pairs if isinstance(node, ast.Name)]
        replaced = False
        for parent, node in sorted(names, key=lambda pair: (pair[1].lineno, pair[1].col_offset)):
            if node.id != name:
                exclusive = exclusive and node.id not in _SEES_ALL_LOCALS
            elif isinstance(node.ctx, ast.Store):
                replaced = True
                exclusive = exclusive and isinstance(statement, ast.Assign)  # else it may or may not be the input
            elif child := _child_called(parent, me, node):
                children.append(child)
            elif not (isinstance(parent, ast.Attribute) and parent.attr in _METADATA):
                exclusive = False
        if replaced:
            break
    return tuple(dict.fromkeys(children)), exclusive


def readers_of(module: nn.Module) -> Readers:
    cls = described_class(module)
    if forward_owner(module) or has_foreign_decorator(cls):
        return Readers()
    names, exclusive = _uses(inspect.unwrap(cls.forward))
    paths: list[Path] = []
    for name in names:
        child = getattr(module, name, None)  # None in a branch that this module never takes
        if isinstance(child, nn.Module) and is_linear(base_layer(child)):
            paths.append((name,))
        elif child is not None:
            exclusive = False
            paths += [(name, *path) for path in readers_of(child).paths] if isinstance(child, nn.Module) else []
    # A registered class's own forward runs, and only its likeness was read.
    return Readers(tuple(paths), exclusive and cls is unsharded_class(module), unsharded_class(module))
