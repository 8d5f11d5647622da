"""Comprehensions. A short one is unrolled. One that is reduced at once, as in `sum(... for ...)`,
is a loop, and one that is made into an array at once is a map, whatever their lengths."""

from __future__ import annotations

import ast
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from arrkernel import library
from arrkernel.errors import CompileError
from arrkernel.frontend import iteration, limits, objects, widening
from arrkernel.frontend.branches import distribute
from arrkernel.frontend.names import walk_scope
from arrkernel.frontend.state import Frame
from arrkernel.frontend.values import Items
from arrkernel.ir import ONE, ZERO, Const
from arrkernel.library import Method, Range, sums
from arrkernel.library.mapping import map_rows

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator

Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp

# The first value of each builtin's result, and its statement for an item. The dots in the names,
# which no variable of the user's can have, are put in after parsing.
_REDUCTIONS: dict[Any, tuple[Any, str]] = {
    sum: (0, "total, lost = add(total, lost, item)"),
    min: (None, "total = item if total is None or item < total else total"),
    max: (None, "total = item if total is None or item > total else total"),
    any: (False, "total = total or (True if item else False)"),
    all: (True, "total = total and (True if item else False)"),
}
_OWN_NAMES = ".total", ".item", ".source", ".lost", ".add"
_TOTAL, _ITEM, _SOURCE, _LOST, _ADD = _OWN_NAMES
_TAKE_ARRAYS = (
    np.array,
    np.asarray,
    np.stack,
    np.vstack,
    np.sum,
    np.prod,
    np.mean,
    np.max,
    np.min,
    np.argmax,
    np.argmin,
)


def unrolled(ev: Evaluator, node: Comprehension, outermost: Items | None = None) -> list[Any]:
    """The items, or for a dict the pairs of keys and values."""
    found: list[Any] = []

    def visit(generators: Sequence[ast.comprehension], items: Items) -> None:
        for position in range(_short_length(ev, items)):
            ev.count_unrolled_trip()
            ev.bind(generators[0].target, items.item(Const(position)))
            if not all(is_kept(test) for test in generators[0].ifs):
                continue
            if generators[1:]:
                visit(generators[1:], iteration.items_of(ev, ev.evaluate(generators[1].iter)))
            elif len(found) >= limits.ITEMS:
                raise CompileError(f"there are over {limits.ITEMS} items here; use a loop")
            else:
                found.extend(_contribution(ev, node))

    def is_kept(test: ast.expr) -> bool:
        return ev.known(library.scalar(bool, [ev.condition(test)]), "which items a list keeps")

    outermost = outermost or _outermost(ev, node)
    with ev.inside(_scope(ev, node)):
        visit(node.generators, outermost)
    return found


def _contribution(ev: Evaluator, node: Comprehension) -> list[Any]:
    """What one trip adds."""
    match node:
        case ast.DictComp(value=ast.expr() as value):
            return [(ev.known(ev.evaluate(node.key), "a key"), ev.evaluate(value))]
        case ast.DictComp():  # `**key`
            return objects.entries_of(ev, ev.evaluate(node.key))
        case _ if isinstance(node.elt, ast.Starred):
            return ev.unpack(ev.evaluate(node.elt.value))
    return [ev.evaluate(node.elt)]


def reduces(function: Any, call: ast.Call) -> bool:
    """Whether a call is `sum`, `min`, `max`, `any` or `all` of a comprehension alone."""
    is_alone = len(call.args) == 1 and not call.keywords
    is_comprehension = is_alone and isinstance(call.args[0], (ast.GeneratorExp, ast.ListComp))
    return is_comprehension and any(function is builtin for builtin in _REDUCTIONS)


def reduced(ev: Evaluator, function: Any, node: Any) -> Any:
    outermost = ev.own(_outermost(ev, node))
    with ev.inside(_scope(ev, node)), ev.unlisted():
        ev.write(_TOTAL, _REDUCTIONS[function][0])
        ev.write(_SOURCE, outermost)
        ev.write(_LOST, sums.NOTHING_LOST)
        ev.write(_ADD, _add_to_sum)
        ev.run([_as_loop(node, function)])
        restored = lambda total: sums.restored(ev, total, ev.lookup(_LOST))
        return ev.given(ev.lookup(_TOTAL), restored if function is sum else _refuse_none)


def _add_to_sum() -> None:
    """A name for the step of `sum`."""


def _sum_step(ev: Evaluator, total: Any, lost: Any, item: Any) -> Any:
    add = lambda *operands: widening.apply(ev, operator.add, operands)
    return distribute(ev, [total, item], lambda x, y: sums.added(ev, x, lost, y, add))


_add_to_sum.__arrkernel_compiled__ = _sum_step  # type: ignore[attr-defined]


def as_argument(ev: Evaluator, function: Any, node: ast.expr) -> Any:
    """The first argument of a call, which may be able to take a comprehension in another form."""
    takes_items = any(function is builtin for builtin in (*_REDUCTIONS, tuple, list))
    if isinstance(node, ast.GeneratorExp) and takes_items:
        with ev.within(node):
            return unrolled(ev, node)
    takes_array = isinstance(node, ast.ListComp) and any(function is f for f in _TAKE_ARRAYS)
    if not takes_array and not (isinstance(node, ast.GeneratorExp) and function is np.fromiter):
        return ev.evaluate(node)
    assert isinstance(node, ast.ListComp | ast.GeneratorExp)
    with ev.within(node):
        items = _outermost(ev, node)
        is_short = isinstance(items.count, Const) and items.count.value <= limits.UNROLLED_TRIPS
        is_ragged = node.generators[1:] or node.generators[0].ifs or type(node.elt) is ast.Starred
        if is_short or items.must_unroll or is_ragged:
            return unrolled(ev, node, items)
        return _mapped(ev, node, items)


def _mapped(ev: Evaluator, node: ast.ListComp | ast.GeneratorExp, items: Items) -> Any:
    def row(ev: Evaluator, receiver: None, position: Any) -> Any:
        with ev.inside(_scope(ev, node)):
            ev.bind(node.generators[0].target, items.item(library.to_index(ev, position)))
            value = as_argument(ev, np.array, node.elt)
        is_plain = library.is_number(value) or isinstance(value, library.Tensor)
        return value if is_plain else ev.apply(np.array, [value])

    return map_rows(ev, Method("row", row, None), Range(ZERO, items.count, ONE, items.count))


def _refuse_none(value: Any) -> Any:
    if value is None:
        raise library.WouldRaise("there are no items to compare")
    return value


def _outermost(ev: Evaluator, node: Comprehension) -> Items:
    return iteration.items_of(ev, ev.evaluate(node.generators[0].iter))


def _short_length(ev: Evaluator, items: Items) -> int:
    is_short = ev.b.decided(ev.b.op("le", items.count, limits.UNROLLED_TRIPS))
    if not items.must_unroll and not ev.settled(is_short):
        raise CompileError(
            f"a comprehension that may have over {limits.UNROLLED_TRIPS} items does not compile; "
            "pass it straight to np.array or sum, or fill an array in a loop"
        )
    return ev.known(library.python_int(items.count), "the length of a comprehension")


def _scope(ev: Evaluator, node: Comprehension) -> Frame:
    if any(generator.is_async for generator in node.generators):
        raise CompileError("an asynchronous comprehension does not compile")
    targets = [part for generator in node.generators for part in walk_scope(generator.target)]
    names = {*(part.id for part in targets if isinstance(part, ast.Name)), *_OWN_NAMES}
    outer = ev.frame
    return Frame(names, outer.namespace, outer.file, outer.lines, outer.caller, parent=outer)


def _as_loop(node: ast.ListComp | ast.GeneratorExp, function: Any) -> ast.stmt:
    known = vars(node).setdefault("loops", {})
    if function not in known:
        item, body = ast.Name(_ITEM, ast.Store()), [_step(function, node.lineno)]
        if isinstance(node.elt, ast.Starred):
            body = [ast.For(item, node.elt.value, body, [])]
        else:
            body.insert(0, ast.Assign([item], node.elt))
        if isinstance(node, ast.GeneratorExp) and function in (any, all):  # These stop early.
            total: ast.expr = ast.Name(_TOTAL, ast.Load())
            body = [ast.If(ast.UnaryOp(ast.Not(), total) if function is any else total, body, [])]
        for generator in reversed(node.generators):
            for test in reversed(generator.ifs):
                body = [ast.If(test, body, [])]
            is_outermost = generator is node.generators[0]
            iterable = ast.Name(_SOURCE, ast.Load()) if is_outermost else generator.iter
            body = [ast.For(generator.target, iterable, body, [])]
        known[function] = ast.fix_missing_locations(ast.copy_location(body[0], node))
    return known[function]


def _step(function: Any, line: int) -> ast.stmt:
    statement = ast.parse(_REDUCTIONS[function][1]).body[0]
    for part in ast.walk(statement):
        if isinstance(part, ast.Name):
            part.id = f".{part.id}"
    return ast.increment_lineno(statement, line - 1)
