"""The combinators, as plain sequential Python. This is what they mean, what runs where they cannot
be compiled, and what raises their errors. `parallel` has their compiled forms.

`xs` is an array or a tuple of arrays, and an operator takes two elements of that form.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

Combine = Callable[[Any, Any], Any]


def map(f: Callable[..., Any], *xs: Any) -> Any:
    """Apply `f` to the rows of the arrays, and stack its results. `f` may return a tuple."""
    if not xs:
        raise TypeError("map needs at least one array")
    if len(lengths := {len(x) for x in xs}) > 1:
        raise ValueError(f"map needs arrays of one length, but got lengths {sorted(lengths)}")
    results = [f(*rows) for rows in zip(*xs)]
    forms = {len(result) if isinstance(result, tuple) else None for result in results}
    if len(forms) > 1:
        raise ValueError("map's function must return the same number of values for every row")
    return _stack(results) if forms <= {None} else tuple(_stack(one) for one in zip(*results))


def reduce(op: Combine, xs: Any, axis: int = -1, initial: Any = None) -> Any:
    """Combine the elements along an axis, in order, by an associative operator.

    `initial`, if given, comes first in each row, once. It need not be neutral.
    """
    parts = [np.moveaxis(x, axis, -1) for x in _arrays("reduce", xs)]
    *outer, length = parts[0].shape
    if initial is None and length == 0:
        raise ValueError("reduce has no elements along its axis, so it needs an `initial` value")
    start = [] if initial is None else [_in_form("reduce", "`initial`", initial, xs)]
    combine = _checked("reduce", op, xs)
    rows = (_elements(xs, [part[at] for part in parts]) for at in np.ndindex(*outer))
    totals = [functools.reduce(combine, start + row) for row in rows]
    return _collect(xs, parts, totals, lambda y: y.reshape(outer)[()])


def scan(op: Combine, xs: Any, axis: int = -1) -> Any:
    """Every inclusive prefix along an axis, combined in order by an associative operator."""
    parts = [np.moveaxis(x, axis, -1) for x in _arrays("scan", xs)]
    shape, combine = parts[0].shape, _checked("scan", op, xs)
    rows = (_elements(xs, [part[at] for part in parts]) for at in np.ndindex(*shape[:-1]))
    prefixes = [x for row in rows for x in itertools.accumulate(row, combine)]
    return _collect(xs, parts, prefixes, lambda y: np.moveaxis(y.reshape(shape), -1, axis))


def hist(op: Combine, neutral: Any, bins: int, keys: Any, xs: Any) -> Any:
    """Combine each element into the bin that its key names. Keys out of range are ignored.

    The operator must be associative and commutative, and `neutral` must leave elements unchanged.
    """
    parts, keys = _arrays("hist", xs), _integers("hist", "keys", keys)
    if operator.index(bins) < 0:
        raise ValueError(f"hist cannot have a negative number of bins, {bins}")
    if len(keys) != len(parts[0]):
        raise ValueError(f"hist has {len(keys)} keys for {len(parts[0])} elements")
    totals, combine = [_in_form("hist", "`neutral`", neutral, xs)] * bins, _checked("hist", op, xs)
    for key, x in zip(keys.tolist(), _elements(xs, parts)):
        if 0 <= key < bins:
            totals[key] = combine(totals[key], x)
    return _collect(xs, parts, totals)


def segmented_reduce(op: Combine, neutral: Any, offsets: Any, xs: Any) -> Any:
    """Reduce each of the ragged rows `xs[offsets[i]:offsets[i + 1]]`. An empty row is `neutral`."""
    parts, combine = _arrays("segmented_reduce", xs), _checked("segmented_reduce", op, xs)
    start = _in_form("segmented_reduce", "`neutral`", neutral, xs)
    rows = _segments("segmented_reduce", offsets, _elements(xs, parts))
    return _collect(xs, parts, [functools.reduce(combine, row, start) for row in rows])


def segmented_scan(op: Combine, offsets: Any, xs: Any) -> Any:
    """Scan each of the ragged rows `xs[offsets[i]:offsets[i + 1]]`, and join the results."""
    parts, combine = _arrays("segmented_scan", xs), _checked("segmented_scan", op, xs)
    rows = _segments("segmented_scan", offsets, _elements(xs, parts))
    return _collect(xs, parts, [x for row in rows for x in itertools.accumulate(row, combine)])


def _stack(rows: Sequence[Any]) -> np.ndarray:
    if any(row is None for row in rows):
        raise TypeError("map's function returned None; it must return a number or an array")
    if len(shapes := {np.shape(row) for row in rows}) > 1:
        raise ValueError(f"map's function returned rows of differing shapes: {sorted(shapes)[:4]}")
    return np.array(rows)


def _arrays(name: str, xs: Any) -> list[np.ndarray]:
    parts = [np.asarray(x) for x in (xs if isinstance(xs, tuple) else (xs,))]
    if not parts or not parts[0].ndim:
        raise ValueError(f"{name} needs an array with at least one axis, or a tuple of them")
    if len(shapes := {part.shape for part in parts}) > 1:
        raise ValueError(f"{name} needs arrays of one shape, but got shapes {sorted(shapes)}")
    return parts


def _integers(name: str, role: str, values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
        raise TypeError(
            f"{name}'s {role} must be a vector of integers, not {array.dtype}{array.shape}"
        )
    return array.astype(np.uint8) if array.dtype == bool else array


def _segments(name: str, offsets: Any, elements: list[Any]) -> Iterable[list[Any]]:
    ends = _integers(name, "offsets", offsets).tolist()
    if not ends:
        raise ValueError(f"{name}'s offsets need one more entry than there are rows")
    for at, (start, end) in enumerate(itertools.pairwise(ends)):
        if end < start:
            raise ValueError(
                f"{name}'s offsets must be sorted, but {end} follows {start} at {at + 1}"
            )
    if ends[0] < 0 or ends[-1] > len(elements):
        raise ValueError(
            f"{name}'s offsets run from {ends[0]} to {ends[-1]}, "
            f"which is out of range for {len(elements)} elements"
        )
    return (elements[start:end] for start, end in itertools.pairwise(ends))


def _elements(xs: Any, parts: Sequence[np.ndarray]) -> list[Any]:
    return list(zip(*parts)) if isinstance(xs, tuple) else list(parts[0])


def _in_form(name: str, role: str, value: Any, xs: Any) -> Any:
    """`value`, checked to be one value for an array, or a tuple as long as a tuple of arrays."""
    form = lambda x: f"a tuple of {len(x)}" if isinstance(x, tuple) else "one value"
    parts = value if isinstance(value, tuple) else (value,)
    arrays = xs if isinstance(xs, tuple) else (xs,)
    ranks = [0 if name in ("reduce", "scan") else np.ndim(x) - 1 for x in arrays]
    fits = lambda part, rank: not isinstance(part, (str, type(None))) and np.ndim(part) <= rank
    if form(value) != form(xs) or not all(fits(*pair) for pair in zip(parts, ranks)):
        raise TypeError(f"{role} of {name} must be {form(xs)}, like an element, not {value!r}")
    return value


def _checked(name: str, op: Combine, xs: Any) -> Combine:
    return lambda left, right: _in_form(name, "the operator's result", op(left, right), xs)


def _collect(
    xs: Any,
    parts: Sequence[np.ndarray],
    results: Sequence[Any],
    shaped: Callable[[np.ndarray], Any] = lambda y: y,
) -> Any:
    """Elements as arrays again, in the form and the dtypes of `xs`."""
    if not isinstance(xs, tuple):
        return shaped(_joined(results).astype(parts[0].dtype))
    columns = [_joined([result[k] for result in results]) for k in range(len(parts))]
    return tuple(shaped(column.astype(part.dtype)) for column, part in zip(columns, parts))


def _joined(elements: Sequence[Any]) -> np.ndarray:
    """Where elements are rows, an empty bin or segment holds a number, which is spread out."""
    shape = max((getattr(x, "shape", ()) for x in elements), key=len, default=())
    return np.array([np.broadcast_to(x, shape) for x in elements] if shape else elements)
