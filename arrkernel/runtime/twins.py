"""--check and --time: a compiled region beside its twin, the same statements in Python.

The twin runs first, on the real variables, between a checkpoint and its restoration. That gives it
exactly the region's inputs, with all their overlaps, whatever way they are reached; and only the
compiled region's effects remain.
"""

import contextlib
import functools
import math
import statistics
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.frontend.interface import MISS, RETURNED, UNBOUND
from arrkernel.frontend.names import usage_of_block
from arrkernel.frontend.source import is_installed
from arrkernel.library.device_array import DeviceArray
from arrkernel.runtime.frames import Frame, Signal
from arrkernel.runtime.opening import referents
from arrkernel.runtime.regions import Stretch
from arrkernel.runtime.runs import Mismatch, Run

_TIMING_SECONDS = 0.3
_FEWEST_REPEATS, _MOST_REPEATS = 3, 25
_LONGEST_SEARCHED = 1000  # Items of a container in which to look for more containers.
_TOLERANCES = {2: 1e-2, 4: 1e-3, 8: 1e-8}  # By size of float, relative to the largest element.


def enter_beside_twin(stretch: Stretch, frame: Frame, run: Run) -> Any:
    """Call a region's entry, and measure or check it on the way."""
    variant = stretch.variant
    entry_arguments = frame.entry_arguments(stretch.variables)
    is_timing = run.options.time and variant not in run.regions
    if not (is_timing or run.options.check):
        return variant.entry(*entry_arguments)
    arguments = variant.arguments(entry_arguments)
    if arguments is MISS:
        return MISS
    compiled = variant.admit(run, arguments)
    own = usage_of_block(stretch.region.body)
    checkpoint = _Checkpoint(frame, map(frame.peek, own.reads), arguments)
    twin = functools.partial(_run_twin, stretch, frame, run)
    twin_seconds = median_seconds = expected = None
    with contextlib.suppress(Exception), checkpoint.restoring():
        start = time.perf_counter()
        twin()
        twin_seconds = time.perf_counter() - start
        expected = checkpoint.changes(copying=True)
    if is_timing and expected is not None:
        twin_seconds = _median_seconds(twin, checkpoint)
        bare = functools.partial(variant.specialisation.link(compiled.run), *entry_arguments)
        with contextlib.suppress(ir.CheckFailed):
            median_seconds = _median_seconds(bare, checkpoint)
    is_first = variant not in run.regions
    values = variant.entry(*entry_arguments)
    region = run.regions[variant]
    if is_first:
        region.twin_seconds, region.median_seconds = twin_seconds, median_seconds
    if run.options.check:
        frame.bind(stretch.variables, values)
        unwanted = own.binds.difference(stretch.region.wanted or ()) | stretch.spent
        found = _first_difference(checkpoint.changes(copying=False), expected, unwanted, checkpoint)
        region.checked = found is None and (is_first or region.checked)
        if found and run.verdict is None:
            lines = f"lines {region.first_line} to {region.last_line}"
            run.verdict = Mismatch(stretch.plan.in_users_words(f"after {lines}, {found}"))
    return values


def _run_twin(stretch: Stretch, frame: Frame, run: Run) -> None:
    run.is_twin = True
    try:
        with np.errstate(all="ignore"):
            frame.run(stretch.twin)
    finally:
        run.is_twin = False


def _median_seconds(action: Callable[[], object], checkpoint: "_Checkpoint") -> float:
    times: list[float] = []
    while len(times) < _FEWEST_REPEATS or (
        len(times) < _MOST_REPEATS and sum(times) < _TIMING_SECONDS
    ):
        with checkpoint.restoring():
            start = time.perf_counter()
            action()
            times.append(time.perf_counter() - start)
    return statistics.median(times)


Place = tuple[int, Any]  # The position of a holder in its checkpoint, and a key within it.


class _Checkpoint:
    """The elements of a region's arrays, and what is in each *holder* that the region can reach:
    a namespace, a closure cell, a list, a dictionary or an object."""

    def __init__(self, frame: Frame, roots: Iterable[Any], arguments: Iterable[Any]) -> None:
        self._frame = frame
        self._arrays = [(x, np.array(x)) for x in arguments if _is_writeable_array(x)]
        self._names = {id(cell): name for name, cell in frame.cells.items()}
        holders = [frame.namespace, frame.temporaries, *frame.cells.values(), *_holders_in(roots)]
        unique = {id(holder): holder for holder in holders}.values()
        self._holders = [(holder, _contents(holder)) for holder in unique]

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._frame.signal = self._frame.returned = None
            for array, elements in self._arrays:
                if np.asarray(array).tobytes() != elements.tobytes():
                    array[...] = elements
            for holder, contents in self._holders:
                _refill(holder, contents)

    def changes(self, copying: bool) -> dict[Place, Any]:
        """What is bound anew, and each array's elements: copies, if `copying`."""
        found: dict[Place, Any] = {}
        for number, (holder, before) in enumerate(self._holders):
            now = _contents(holder)
            for key in before.keys() | now.keys():
                if now.get(key, UNBOUND) is not before.get(key, UNBOUND):
                    found[number, key] = now.get(key, UNBOUND)
        if self._frame.signal is Signal.RETURN:
            found[-1, RETURNED] = self._frame.returned
        found |= {(-2, number): array for number, (array, _) in enumerate(self._arrays)}
        return {place: _detached(value) for place, value in found.items()} if copying else found

    def value_before(self, place: Place) -> Any:
        return self._holders[place[0]][1].get(place[1], UNBOUND) if place[0] >= 0 else UNBOUND

    def variable_at(self, place: Place) -> str | None:
        holder = self._holders[place[0]][0] if place[0] >= 0 else None
        if holder is self._frame.namespace or holder is self._frame.temporaries:
            return place[1]
        return self._names.get(id(holder))


def _is_writeable_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | DeviceArray) and value.flags.writeable


def _holders_in(roots: Iterable[Any]) -> Iterator[Any]:
    pending, seen = list(roots), set()
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, types.ModuleType):
            continue
        seen.add(id(value))
        if isinstance(value, list | dict):
            yield value
        if isinstance(value, list | tuple | dict):
            if len(value) <= _LONGEST_SEARCHED:
                pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, types.FunctionType):
            if not is_installed(value.__code__):
                yield from [value.__globals__, *(value.__closure__ or ())]
                pending += referents(value)
        elif isinstance(value, types.MethodType):
            pending += [value.__self__, value.__func__]
        elif isinstance(value, functools.partial):
            pending += [value.func, value.args, value.keywords]
        elif isinstance(value, type):
            pending += [part for base in value.__mro__[:-1] for part in vars(base).values()]
        elif isinstance(getattr(value, "__dict__", None), dict):
            pending += [vars(value), type(value)]
            pending += [getattr(value, "__ark_function__", None)] if callable(value) else []


def _contents(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):
            return {"": holder.cell_contents}
        return {}
    return dict(enumerate(holder)) if isinstance(holder, list) else dict(holder)


def _refill(holder: Any, contents: dict[Any, Any]) -> None:
    if isinstance(holder, list):
        holder[:] = contents.values()
    elif isinstance(holder, dict):
        for key in holder.keys() - contents.keys():
            del holder[key]
        holder.update(contents)
    elif contents:
        holder.cell_contents = contents[""]
    else:
        del holder.cell_contents


def _detached(value: Any) -> Any:
    """A copy that restoring the checkpoint does not change."""
    if isinstance(value, np.ndarray | DeviceArray):
        return np.array(value)
    if type(value) in (list, tuple):
        return type(value)(map(_detached, value))
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    return value


def _first_difference(
    ours: dict[Place, Any],
    pythons: dict[Place, Any] | None,
    unwanted: frozenset[str],
    checkpoint: _Checkpoint,
) -> str | None:
    if pythons is None:
        return "Python raised an exception, and the compiled code did not"
    for place in [*pythons, *ours.keys() - pythons.keys()]:
        name = checkpoint.variable_at(place)
        if name in unwanted or str(name).startswith("__"):
            continue
        before = checkpoint.value_before(place)
        if found := difference(ours.get(place, before), pythons.get(place, before)):
            nameless = "an array that was updated in place" if place[0] == -2 else "a result"
            return f"{f'`{name}`' if name else nameless} {found}"
    return None


def difference(ours: Any, pythons: Any) -> str | None:
    """How a compiled result differs from Python's, beyond what regrouping float sums explains."""
    if ours is pythons:
        return None
    if ours is UNBOUND or pythons is UNBOUND:
        return f"is bound only by {'Python' if ours is UNBOUND else 'the compiled code'}"
    if isinstance(ours, np.ndarray | DeviceArray) and isinstance(pythons, np.ndarray | DeviceArray):
        return _difference_of_arrays(np.asarray(ours), np.asarray(pythons))
    if type(ours) is not type(pythons):
        return f"has type {type(ours).__name__}, and in Python {type(pythons).__name__}"
    if isinstance(ours, dict):
        ours, pythons = list(ours.items()), list(pythons.items())
    if isinstance(ours, list | tuple):
        if len(ours) != len(pythons):
            return f"has {len(ours)} items, and in Python {len(pythons)}"
        return next(filter(None, map(difference, ours, pythons)), None)
    if isinstance(ours, int | float | complex | np.number | np.bool_ | str):
        return _difference_of_arrays(np.asarray(ours), np.asarray(pythons))
    return None


def _difference_of_arrays(ours: np.ndarray, pythons: np.ndarray) -> str | None:
    if (ours.dtype, ours.shape) != (pythons.dtype, pythons.shape):
        return (
            f"is {ours.dtype}{list(ours.shape)}, and in Python {pythons.dtype}{list(pythons.shape)}"
        )
    if ours.dtype.kind in "fc":
        scale = float(np.abs(pythons[np.isfinite(pythons)]).max(initial=0))
        relative = _TOLERANCES.get(ours.real.itemsize, _TOLERANCES[8])
        noise = math.sqrt(np.finfo(ours.dtype).eps) * relative  # Of results that cancel to nothing.
        with np.errstate(all="ignore"):
            differs = ~np.isclose(ours, pythons, 0, relative * scale + noise, equal_nan=True)
    else:
        differs = ours != pythons
    if not np.any(differs):
        return None
    if not ours.ndim:
        return f"is {ours}, and in Python {pythons}"
    at = tuple(map(int, np.unravel_index(np.argmax(differs), ours.shape)))
    count = f"{np.count_nonzero(differs)} of {ours.size} elements"
    return f"differs at {count}: at {list(at)} it is {ours[at]}, and in Python {pythons[at]}"
