"""Calls: the user's functions are inlined, and the library's emit their own IR."""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from arrkernel import library
from arrkernel.errors import CompileError
from arrkernel.frontend import iteration, objects
from arrkernel.frontend.advice import Opaque
from arrkernel.frontend.branches import branch, distribute, select
from arrkernel.frontend.inputs import MAPPINGS, is_named_tuple
from arrkernel.frontend.interface import UNBOUND, Unsupported
from arrkernel.frontend.names import usage_of_block, walk_scope
from arrkernel.frontend.source import FunctionNode, definition_of, is_installed
from arrkernel.frontend.state import FINISHED, RESULT, Frame, Live
from arrkernel.frontend.values import (
    Choice,
    Closure,
    Items,
    Parent,
    Partial,
    assemble,
    is_primitive,
)
from arrkernel.library import Either, Method, WouldRaise
from arrkernel.library.mapping import vectorized

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator

_NOT_PLAIN = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PLACEHOLDER = getattr(functools, "Placeholder", object())
Keywords = Mapping[str, Any]


def call(ev: Evaluator, function: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    match function:
        case Choice():
            return distribute(ev, [function], lambda chosen: call(ev, chosen, args, kwargs))
        case Partial():
            args = _after(function.args, args)
            return call(ev, function.function, args, {**function.kwargs, **kwargs})
        case Closure():
            home = function.frame
            frame = _frame(ev, function.node, home.namespace, home.file, home.lines, parent=home)
            return _inline(ev, function.node, frame, args, kwargs, function.defaults.get, None)
        case Live():
            return _call_live(ev, function, args, kwargs)
        case Method(function=method) if method in objects.METHODS.values():
            return _call_checked(function.function, [ev, function.receiver, *args], kwargs)
        case type() if is_named_tuple(function) and "_make" in vars(function):
            return _named_tuple(function, args, kwargs)
    own = next((rule for known, rule in _BUILTINS if known is function), None)
    if own:
        return distribute(ev, args, lambda *given: _call_checked(own, [ev, *given], kwargs))
    if is_primitive(function):
        return function.__arrkernel_compiled__(ev, *args, **kwargs)
    if isinstance(function, Method) or library.knows(function):
        args = [iteration.unpack(ev, x) if isinstance(x, Items) else x for x in args]
        return ev.apply(function, args, kwargs)
    if not callable(function):
        raise WouldRaise(f"a {objects.type_of(function).__name__} cannot be called")
    raise Opaque(function)


def _after(given: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """A partial's positional arguments. Those of the call fill its placeholders first."""
    rest = [*args]
    gaps = [isinstance(one, Live) and one.value is _PLACEHOLDER for one in given]
    if sum(gaps) > len(rest):
        raise WouldRaise("a placeholder has no argument")
    return [rest.pop(0) if is_gap else one for one, is_gap in zip(given, gaps)] + rest


def _call_checked(rule: Callable[..., Any], args: Sequence[Any], kwargs: Keywords) -> Any:
    try:
        inspect.signature(rule).bind(*args, **kwargs)
    except TypeError as error:
        raise CompileError(f"a call with these arguments does not compile: {error}") from None
    return rule(*args, **kwargs)


def _named_tuple(kind: Any, args: Sequence[Any], kwargs: Keywords) -> Any:
    try:
        return assemble(kind, kind(*args, **kwargs))
    except TypeError as error:
        raise WouldRaise(str(error)) from None


def _call_live(ev: Evaluator, callee: Live, args: Sequence[Any], kwargs: Keywords) -> Any:
    function, is_vouched = callee.value, False
    while inspect.getattr_static(function, "__ark_function__", None) is not None:
        inner = ev.inputs.original((callee, "__ark_function__"))
        if not isinstance(inner, Live):
            return call(ev, inner, args, kwargs)
        callee, function, is_vouched = inner, inner.value, True
    if type(function) is not types.FunctionType:
        if isinstance(inspect.getattr_static(type(function), "__call__", None), types.FunctionType):
            method = objects.get_attribute(ev, type(function), "__call__")
            return call(ev, method, [callee, *args], kwargs)
        raise Opaque(function)
    code, variable = function.__code__, callee.variable
    ev.guards.require_same(f"{variable}.__code__", code)
    if code.co_flags & _NOT_PLAIN:
        raise CompileError(f"{code.co_name}() is a generator or a coroutine, so does not compile")
    package = _package(function.__globals__)
    is_own = is_vouched or ev.is_outermost or package == _package(ev.frame.namespace.value)
    is_ours = package == "arrkernel"
    if not hasattr(function, "__arrkernel_inline__") if is_ours else is_installed(code) > is_own:
        raise Opaque(function)
    node, file, lines = definition_of(code)
    namespace = ev.inputs.namespace(function.__globals__, f"{variable}.__globals__")
    cells = {name: partial(ev.cell, callee, k, name) for k, name in enumerate(code.co_freevars)}
    frame = _frame(ev, node, namespace, file, lines, cells=cells)
    return _inline(ev, node, frame, args, kwargs, partial(_default, ev, callee), function)


def _package(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__", "")).partition(".")[0]


def _default(ev: Evaluator, callee: Live, name: str, missing: Any) -> Any:
    function, label = callee.value, f"{callee.label}.{name}"
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    if name in positional:
        values, key = function.__defaults__ or (), positional.index(name) - len(positional)
        code, exists = f"({callee.variable}.__defaults__ or ())[{key}]", -key <= len(values)
    else:
        values, key = function.__kwdefaults__ or {}, name
        code, exists = f"({callee.variable}.__kwdefaults__ or {{}})[{key!r}]", key in values
    return ev.inputs.load(values[key], code, label) if exists else missing


def _frame(
    ev: Evaluator, node: FunctionNode, namespace: Live, file: str, lines: Sequence[str], **rest: Any
) -> Frame:
    if "scope" not in vars(node):
        vars(node)["scope"] = _scope_of(node)
    names, declared_global = vars(node)["scope"]
    return Frame(names, namespace, file, lines, ev.b.span, declared_global=declared_global, **rest)


def _scope_of(node: FunctionNode) -> tuple[frozenset[str], frozenset[str]]:
    """A function's local names, and those that it declares global."""
    body = [ast.Expr(node.body)] if isinstance(node, ast.Lambda) else node.body
    inside = [inner for statement in body for inner in walk_scope(statement)]
    if any(isinstance(inner, (ast.Yield, ast.YieldFrom)) for inner in inside):
        raise CompileError("a generator function does not compile")
    declared = {
        kind: {name for inner in inside if isinstance(inner, kind) for name in inner.names}
        for kind in (ast.Global, ast.Nonlocal)
    }
    names = usage_of_block(body).binds - declared[ast.Global] - declared[ast.Nonlocal]
    given = node.args
    parameters = [*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg]
    return names | {each.arg for each in parameters if each}, frozenset(declared[ast.Global])


def _match_arguments(
    ev: Evaluator, given: ast.arguments, args: Sequence[Any], kwargs: Keywords, default: Any
) -> dict[str, Any]:
    positional = [each.arg for each in given.posonlyargs + given.args]
    by_keyword = [each.arg for each in given.args + given.kwonlyargs]
    bound = dict(zip(positional, args))
    extra = {name: value for name, value in kwargs.items() if name not in by_keyword}
    is_repeated = any(name in bound for name in kwargs if name in by_keyword)
    has_surplus = (args[len(positional) :] and not given.vararg) or (extra and not given.kwarg)
    if is_repeated or has_surplus:
        raise WouldRaise("the arguments do not match the function's parameters")
    bound.update({name: value for name, value in kwargs.items() if name in by_keyword})
    for name in positional + by_keyword:
        if name not in bound:
            bound[name] = default(name, WouldRaise)
            if bound[name] is WouldRaise:
                raise WouldRaise(f"the argument {name} is missing")
    if given.vararg:
        bound[given.vararg.arg] = tuple(args[len(positional) :])
    if given.kwarg:
        bound[given.kwarg.arg] = ev.own(extra)
    return bound


def _inline(
    ev: Evaluator,
    node: FunctionNode,
    frame: Frame,
    args: Sequence[Any],
    kwargs: Keywords,
    default: Callable[[str, Any], Any],
    function: Any,
) -> Any:
    arguments = _match_arguments(ev, node.args, args, kwargs, default)
    is_outermost = ev.is_outermost
    try:
        with ev.calling(node), ev.inside(frame):
            for name, value in arguments.items():
                ev.write(name, value)
            if isinstance(node, ast.Lambda):
                with ev.at(frame.span(node.body.lineno)):
                    return ev.evaluate(node.body)
            ev.run(node.body)
            result = lambda: ev.state.get((frame, RESULT))
            with ev.at(frame.span(node.lineno)):
                return branch(ev, ev.flag(FINISHED), result, lambda: None)
    except Unsupported as inner:
        inner.function = function
        if is_outermost:
            raise
        outer = Unsupported(inner.reason, inner.span)
        outer.inner, outer.function, outer.raises = inner, function, inner.raises
        raise outer from None


# Builtins that look at Python's own structures


def _by_type(ev: Evaluator, value: Any, answer: Callable[[type], Any]) -> Any:
    if isinstance(value, Either):
        return select(ev, value.choices, lambda number: answer(library.type_of(number)))
    return answer(objects.type_of(value))


def _isinstance(ev: Evaluator, value: Any, kinds: Any, /) -> Any:
    known = ev.known(kinds, "the class in isinstance")
    return _by_type(ev, value, lambda kind: issubclass(kind, known))


def _type(ev: Evaluator, value: Any, /) -> Any:
    return _by_type(ev, value, lambda kind: kind)


def _is_callable(ev: Evaluator, value: Any, /) -> bool:
    if isinstance(value, (Closure, Partial, Method)):
        return True
    return callable(value.value if isinstance(value, Live) else value)


def _dict(ev: Evaluator, /, **entries: Any) -> dict[str, Any]:
    return ev.own(entries)


def _getattr(ev: Evaluator, value: Any, name: Any, /) -> Any:
    return objects.get_attribute(ev, value, ev.known(name, "the name of an attribute"))


def _hasattr(ev: Evaluator, value: Any, name: Any, /) -> Any:
    name = ev.known(name, "the name of an attribute")
    if not isinstance(value, Live):
        if isinstance(value, (type, types.ModuleType, Closure)):
            raise Opaque(hasattr)
        return _by_type(ev, value, lambda kind: hasattr(kind, name))
    kind = type(value.value)
    if isinstance(inspect.getattr_static(kind, name, None), types.FunctionType):
        return True
    if kind in (list, *MAPPINGS):
        return hasattr(kind, name)
    if hasattr(kind, name) or hasattr(kind, "__getattr__") or ev.is_assigned((value, name)):
        raise Opaque(hasattr)
    return ev.inputs.original((value, name)) is not UNBOUND


def _super(ev: Evaluator) -> Parent:
    node = ev.functions[-1] if ev.functions else None
    parameters = node.args.posonlyargs + node.args.args if node else []
    if not parameters or "__class__" not in ev.frame.cells:
        raise Opaque(super)
    return Parent(ev.lookup("__class__"), ev.lookup(parameters[0].arg))


_BUILTINS: Sequence[tuple[Any, Callable[..., Any]]] = (
    (len, objects.length_of),
    (enumerate, iteration.enumerated),
    (zip, iteration.zipped),
    (reversed, iteration.reversed_items),
    (itertools.product, iteration.crossed),
    (itertools.count, iteration.counted),
    (itertools.pairwise, iteration.paired),
    (map, iteration.mapped),
    (reduce, iteration.folded),
    (np.ndenumerate, iteration.with_indices),
    (np.ndindex, iteration.grid_indices),
    (tuple, lambda ev, items=(), /: tuple(iteration.unpack(ev, items))),
    (list, lambda ev, items=(), /: ev.own(iteration.unpack(ev, items))),
    (dict, _dict),
    (np.vectorize, lambda ev, pyfunc: vectorized(pyfunc)),
    (partial, lambda ev, function, /, *args, **kwargs: Partial(function, args, kwargs)),
    (isinstance, _isinstance),
    (type, _type),
    (callable, _is_callable),
    (getattr, _getattr),
    (hasattr, _hasattr),
    (super, _super),
)
