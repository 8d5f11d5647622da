"""Whether a statement that runs as Python is array work, and so a fallback, or only bookkeeping.

The statement has been split down to one operation, so its operands are variables that can be looked
at. An operator is array work if an operand is an array. A call is, if it takes or makes an array,
unless it only prints, plots, stores or inspects.
"""

import ast
import builtins
import types
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from arrkernel.frontend.inputs import MAPPINGS
from arrkernel.frontend.interface import UNBOUND
from arrkernel.frontend.names import is_sealed, usage

# fmt: off
_INSPECTING_BUILTINS = frozenset([
    print, len, isinstance, type, id, repr, str, format, range, zip, enumerate, reversed, iter,
    next, list, tuple, dict, set, getattr, setattr, hasattr, callable, bool, int, float, complex,
])
_BOOKKEEPING_PACKAGES = frozenset([
    "matplotlib", "mpl_toolkits", "matplotlib_inline", "seaborn", "plotly", "bokeh", "altair",
    "PIL", "imageio", "IPython", "ipywidgets", "ipykernel", "tqdm", "logging", "warnings", "pprint",
    "pickle", "_pickle", "json", "collections", "itertools", "functools", "dataclasses", "_io",
])
_BOOKKEEPING_FUNCTIONS = frozenset([
    "tolist", "item", "tobytes", "tofile", "dump", "dumps", "save", "savez", "savez_compressed",
    "savetxt", "array2string", "array_str", "array_repr", "shares_memory", "may_share_memory",
    "shape", "ndim", "size", "result_type", "setflags", "plot", "head", "tail", "to_string",
    "to_csv", "to_device", "synchronize", "cuda_kernel",
])
# fmt: on
_CONTAINERS = (list, *MAPPINGS, set, deque, str, tuple)
_SCALARS = (str, bytes, int, float, complex, np.generic, type(None))
_NUMERIC_PACKAGES = ("numpy", "scipy", "pandas")


def is_array(value: Any) -> bool:
    kind = type(value)
    return hasattr(kind, "__array__") and not issubclass(kind, np.generic)


def holds_array(value: Any) -> bool:
    """Whether this is an array, or a sequence or a call's result that starts with one."""
    if isinstance(value, list | tuple) and value:
        return is_array(value[0])
    return is_array(value)


def operands_of(statement: ast.stmt) -> list[str]:
    """The variables that make the statement array work if one of them is an array."""
    parts: Sequence[ast.AST]
    match statement:
        case ast.AugAssign(target=target, value=ast.List() | ast.Tuple() | ast.Dict()):
            parts = [target.value if isinstance(target, ast.Subscript) else target]
        case ast.AugAssign(target=ast.Subscript(value=base)):
            parts = [base, statement.value]
        case ast.AugAssign():
            parts = [statement.target, statement.value]
        case ast.Assign(targets=targets, value=value):
            stores = [part for target in targets for part in ast.walk(target)]
            bases = [part.value for part in stores if isinstance(part, ast.Subscript)]
            parts = [*bases, *_computed(value)]
        case ast.Expr(value=value):
            parts = _computed(value)
        case _:
            parts = [statement] if is_sealed(statement) else []
    return [name for part in parts for name in _names_in(part)]


def _names_in(root: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(root) if isinstance(node, ast.Name)]


def _computed(value: ast.expr) -> list[ast.expr]:
    match value:
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]) | ast.BinOp(left=ast.Constant(value=str())):
            return []
        case ast.BinOp(left=left, right=right):
            return [side for side in (left, right) if not isinstance(side, ast.List | ast.Tuple)]
        case ast.UnaryOp() | ast.Compare() | ast.ListComp() | ast.SetComp() | ast.DictComp():
            return [value]
        case ast.Subscript():
            return [value.value]
        case ast.Call():
            return [value]
    return []


def is_plainly_bookkeeping(statement: ast.stmt, peek: Callable[[str], Any]) -> bool:
    """Whether it is certain, with no help from the evaluator, that there is nothing to compile."""
    match statement:
        case ast.Assign(targets=[ast.Name()]) | ast.Expr() | ast.Return() | ast.AugAssign():
            pass
        case _:
            return False
    reads = usage(statement).reads
    match statement if isinstance(statement, ast.AugAssign) else statement.value:
        case value if _is_inert(value):
            return True
        case ast.Subscript(ast.Name(id=base), key):
            if _is_inert(key) and type(peek(base)) in _CONTAINERS:
                return True
        case ast.Call(ast.Attribute(ast.Name(id=receiver)), arguments, []):
            if type(peek(receiver)) in _CONTAINERS:
                if all(map(_is_inert, arguments)):
                    return True
                if not any(receiver in _names_in(argument) for argument in arguments):
                    reads -= {receiver}
    for name in reads:
        value = peek(name)
        if not (isinstance(value, _SCALARS) or (value is UNBOUND and name in vars(builtins))):
            return False
    return True


def _is_inert(node: ast.AST | None) -> bool:
    """Whether this only names values, or puts them in a tuple."""
    if isinstance(node, ast.Tuple):
        return all(map(_is_inert, node.elts))
    if isinstance(node, ast.UnaryOp):
        return isinstance(node.operand, ast.Constant)
    return isinstance(node, ast.Name | ast.Constant | None)


def is_bookkeeping(callee: Any) -> bool:
    """Whether a call of this computes nothing on arrays, whatever it is given."""
    owner = getattr(callee, "__self__", None)
    if isinstance(owner, _CONTAINERS):
        return True
    if isinstance(callee, type | types.BuiltinFunctionType) and callee in _INSPECTING_BUILTINS:
        return True
    module = _module_of(callee)
    package = module.partition(".")[0]
    if package in _BOOKKEEPING_PACKAGES or ".plotting" in module or ".testing" in module:
        return True
    if isinstance(callee, type):
        return package not in _NUMERIC_PACKAGES
    if module == "arrkernel.runtime.handwritten":
        return True
    name = getattr(callee, "__name__", "")
    return name in _BOOKKEEPING_FUNCTIONS and package in (*_NUMERIC_PACKAGES, "arrkernel")


def _module_of(callee: Any) -> str:
    owner = getattr(callee, "__self__", None)
    if isinstance(callee, types.BuiltinMethodType) and not isinstance(owner, types.ModuleType):
        return type(owner).__module__
    return str(getattr(callee, "__module__", None) or type(callee).__module__)
