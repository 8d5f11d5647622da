"""Sending a function to another process, with the source that the compiler will need there.

Cloudpickle sends a notebook's functions by value, but neither their text nor their file names.
"""

import functools
import linecache
import pickle
import sys
from contextvars import ContextVar
from types import CodeType, FunctionType
from typing import Any

from arrkernel.frontend.source import is_installed
from arrkernel.runtime.opening import referents

Sources = list[tuple[FunctionType, str, list[str]]]

_is_in_cloudpickle = ContextVar("is_in_cloudpickle", default=False)


class WithSource:
    """Pickles, with any pickler, as the function that it holds."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __reduce__(self) -> Any:
        parts = (self._function, _sources(self._function))
        if _is_in_cloudpickle.get():  # The function refers to a jitted one, maybe to itself.
            return _restored, parts
        import cloudpickle

        token = _is_in_cloudpickle.set(True)
        try:
            return _loaded, (cloudpickle.dumps(parts),)
        finally:
            _is_in_cloudpickle.reset(token)


def imported_as(function: Any) -> Any:
    """What another process would find under the function's module and name."""
    module = getattr(function, "__module__", None)
    found: Any = sys.modules.get(module) if module and module != "__main__" else None
    for part in getattr(function, "__qualname__", "?").split("."):
        found = getattr(found, part, None)
    return found


def _sources(function: Any) -> Sources:
    """For each function that this one reaches, and that cannot be imported."""
    sources: Sources = []
    seen: set[int] = set()
    pending = [function]
    while pending:
        value = pending.pop()
        if id(value) in seen or not callable(value) or imported_as(value) is value:
            continue
        seen.add(id(value))
        pending += [getattr(value, name, None) for name in ("__wrapped__", "__func__", "func")]
        pending += [type(getattr(value, "__self__", None)), type(value)]
        if isinstance(value, type):
            pending += vars(value).values()
        elif isinstance(value, FunctionType) and not is_installed(value.__code__):
            file = value.__code__.co_filename
            sources.append((value, file, linecache.getlines(file)))
            pending += referents(value)
    return sources


def _loaded(pickled: bytes) -> Any:
    return _restored(*pickle.loads(pickled))


def _restored(function: Any, sources: Sources) -> Any:
    for each, file, lines in sources:
        if lines and linecache.getlines(file) != lines:
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
        each.__code__ = _in_file(each.__code__, file)
    return function


@functools.lru_cache(maxsize=256)
def _in_file(code: CodeType, file: str) -> CodeType:
    """Equal code comes back as one object, so that a worker compiles once for all its tasks."""
    constants = [_in_file(c, file) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.replace(co_filename=file, co_consts=tuple(constants))
