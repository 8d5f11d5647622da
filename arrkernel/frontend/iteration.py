"""What can be iterated over, and the builtins that make iterators."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from arrkernel import library
from arrkernel.errors import CompileError
from arrkernel.frontend import limits, objects
from arrkernel.frontend.inputs import MAPPINGS
from arrkernel.frontend.state import Live
from arrkernel.frontend.values import Items
from arrkernel.ir import Atom, Const, product
from arrkernel.library import Range, Tensor, WouldRaise
from arrkernel.library.arguments import MISSING
from arrkernel.library.sequences import Flat

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator

_ENDLESS = 2**50


def items_of(ev: Evaluator, value: Any) -> Items:
    if isinstance(value, Items):
        ev.use_up(value)
        return value
    if isinstance(value, (Tensor, Range, range, Flat, str)):
        return Items(library.length(ev, value), lambda k: library.item(ev, value, k))
    if isinstance(value, Live) and type(value.value) is list:
        return _listed(ev.inputs.length(value), lambda k: ev.read((value, k)))
    if isinstance(value, dict) or (isinstance(value, Live) and type(value.value) in MAPPINGS):
        value = objects.keys_of(ev, value)
    if isinstance(value, (tuple, list)):
        return _over_sequence(value)
    if library.is_number(value) or value is None:
        raise WouldRaise("only a collection can be iterated over")
    raise objects.refusal(value, "iterating over")


def _listed(count: int, item: Any) -> Items:
    if count > limits.ITEMS:
        raise CompileError(f"there are over {limits.ITEMS} items here; use an array")
    return Items(Const(count), lambda k: item(k.value), must_unroll=True)  # type: ignore[attr-defined]


def _over_sequence(sequence: Sequence[Any]) -> Items:
    count = len(sequence)

    def item(position: int) -> Any:
        if len(sequence) != count:
            raise CompileError("a list changes its length while a loop runs over it")
        return sequence[position]

    return _listed(count, item)


def unpack(ev: Evaluator, value: Any, count: int | None = None) -> list[Any]:
    """All the items. Python raises unless there are `count`, if that is given."""
    if isinstance(value, (Tensor, Range)):
        return list(library.unpack(ev, value, count))
    items = items_of(ev, value)
    if count is not None:
        ev.require(ev.b.op("eq", items.count, count), "there are not as many values as targets")
    else:
        length = library.python_int(items.count)
        count = length if type(length) is int else ev.constant(length, "the number of items")
    if count > limits.ITEMS:
        raise CompileError(f"there are over {limits.ITEMS} items here; use an array or a loop")
    return [items.item(Const(k)) for k in range(count)]


def enumerated(ev: Evaluator, iterable: Any, start: Any = 0) -> Items:
    items, first = items_of(ev, iterable), library.to_index(ev, start)

    def item(k: Atom) -> Any:
        return library.python_int(ev.b.op("add", first, k)), items.item(k)

    return ev.own(Items(items.count, item, items.must_unroll))


def zipped(ev: Evaluator, *iterables: Any, strict: Any = False) -> Items:
    columns = [items_of(ev, iterable) for iterable in iterables]
    counts = [column.count for column in columns] or [Const(0)]
    for other in counts[1:] if ev.known(strict, "zip's strict") else ():
        ev.require(ev.b.op("eq", counts[0], other), "the arguments of zip differ in length")
    count = reduce(lambda left, right: ev.b.op("min", left, right), counts)
    must_unroll = any(column.must_unroll for column in columns)
    if must_unroll:
        count = Const(ev.known(library.python_int(count), "the length of a zip with a tuple"))
    return ev.own(Items(count, lambda k: tuple([c.item(k) for c in columns]), must_unroll))


def reversed_items(ev: Evaluator, sequence: Any) -> Items:
    if isinstance(sequence, Items):
        raise WouldRaise("an iterator cannot be reversed")
    items = items_of(ev, sequence)
    return ev.own(Items(items.count, lambda k: items.item(items.count - 1 - k), items.must_unroll))


def crossed(ev: Evaluator, *iterables: Any, repeat: Any = 1) -> Items:
    """`itertools.product`. It reads its arguments up front, so arrays have to be short."""
    columns = [
        items_of(ev, each if isinstance(each, (Range, range)) else unpack(ev, each))
        for each in iterables
    ] * ev.known(repeat, "the number of repeats")

    def item(flat: Atom) -> tuple[Any, ...]:
        found = []
        for column in reversed(columns[1:]):
            outer = ev.b.op("quot", flat, column.count)
            found.append(column.item(ev.b.op("rem", flat, column.count)))
            flat = outer
        return (*(column.item(flat) for column in columns[:1]), *reversed(found))

    count = product(column.count for column in columns)
    ev.require(ev.b.op("le", _approximate(ev, columns), 2.0**62), "a product is too long")
    if must_unroll := any(column.must_unroll for column in columns):
        count = _listed(ev.known(library.python_int(count), "the length of a product"), None).count
    return ev.own(Items(count, item, must_unroll))


def _approximate(ev: Evaluator, columns: Sequence[Items]) -> Atom:
    real = library.NUMBERS[float]
    counts = [Const(1, real), *(ev.b.cast(column.count, real) for column in columns)]
    return reduce(lambda left, right: ev.b.op("mul", left, right), counts)


def grid_indices(ev: Evaluator, *shape: Any) -> Items:
    """`np.ndindex`."""
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    for size in sizes:
        ev.require(ev.b.op("le", 0, library.to_index(ev, size)), "a size is negative")
    return crossed(ev, *(ev.apply(range, [size]) for size in sizes))


def with_indices(ev: Evaluator, arr: Any) -> Items:
    """`np.ndenumerate`."""
    array = ev.apply(np.asarray, [arr])
    indices = items_of(ev, grid_indices(ev, library.attribute(ev, array, "shape")))

    def item(k: Atom) -> Any:
        at = indices.item(k)
        return at, objects.get_item(ev, array, at)

    return ev.own(Items(indices.count, item))


def counted(ev: Evaluator, start: Any = 0, step: Any = 1) -> Items:
    """`itertools.count`, of ints. A loop that has not left it after weeks is replayed."""
    if any(library.type_of(number) is not int for number in (start, step)):
        raise CompileError("itertools.count compiles only for Python's ints")

    def item(k: Atom) -> Any:
        ev.require(ev.b.op("lt", k, _ENDLESS - 1), "a count is too long")
        moved = ev.apply(operator.mul, [library.python_int(k), step])
        return ev.apply(operator.add, [start, moved])

    return ev.own(Items(Const(_ENDLESS), item))


def mapped(ev: Evaluator, function: Any, first: Any, /, *others: Any, strict: Any = False) -> Items:
    """The builtin `map`."""
    rows = items_of(ev, zipped(ev, first, *others, strict=strict))
    item = lambda k: ev.invoke(function, rows.item(k), {})
    return ev.own(Items(rows.count, item, rows.must_unroll))


def paired(ev: Evaluator, iterable: Any, /) -> Items:
    """`itertools.pairwise`. An array is read up front, so it has to be short."""
    if not isinstance(iterable, (Range, range)):
        iterable = tuple(unpack(ev, iterable))
    items = items_of(ev, iterable)
    item = lambda k: (items.item(k), items.item(k + 1))
    return ev.own(Items(ev.b.op("max", items.count - 1, 0), item, items.must_unroll))


def folded(ev: Evaluator, function: Any, iterable: Any, /, initial: Any = MISSING) -> Any:
    """`functools.reduce`, unrolled."""
    items = [initial] * (initial is not MISSING) + unpack(ev, iterable)
    if not items:
        raise WouldRaise("reduce has nothing to start from")
    return reduce(lambda left, right: ev.invoke(function, [left, right], {}), items)
