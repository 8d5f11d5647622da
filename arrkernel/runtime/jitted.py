"""What `jit` returns: the function, with the compiler in front of it."""

import functools
import linecache
import pickle
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar

from arrkernel.frontend.source import is_installed
from arrkernel.runtime.calls import dispatcher_for
from arrkernel.runtime.opening import referents
from arrkernel.runtime.options import Options
from arrkernel.runtime.tracebacks import hide_our_frames

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_is_in_cloudpickle = ContextVar("is_in_cloudpickle", default=False)


class Jitted(Generic[Parameters, Result]):
    """It has the function's name, signature and docstring, binds as a method, and pickles."""

    __slots__ = ("__ark_function__", "__dict__", "__weakref__", "_call", "_options")
    __qualname__: str

    def __init__(self, function: Callable[Parameters, Result], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__ark_function__ = function
        self._options = options
        self._call = dispatcher_for(options, [function]).call

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return self._call(self.__ark_function__, args, kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Result]:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"ark.jit({self.__ark_function__!r})"

    def __reduce__(self) -> Any:
        """A decorated function has given its name to us, so pickle cannot find it by that name.
        We go by that name ourselves, or by value if we are the notebook's, which has no module."""
        function: Any = self.__ark_function__
        if _found_by_name(function) is self:
            if function.__module__ != "__main__":
                return self.__qualname__
            if not _is_in_cloudpickle.get():
                function = _ByValue(function)
        return _unpickled, (function, self._options, _sources_in_memory(self.__ark_function__))


class _ByValue:
    def __init__(self, function: Any) -> None:
        self._function = function

    def __reduce__(self) -> Any:
        import cloudpickle

        token = _is_in_cloudpickle.set(True)  # The function may well refer to itself.
        try:
            return pickle.loads, (cloudpickle.dumps(self._function),)
        finally:
            _is_in_cloudpickle.reset(token)


def _unpickled(function: Any, options: Options, sources: dict[str, list[str]]) -> Jitted[..., Any]:
    for file, lines in sources.items():
        linecache.cache[file] = (sum(map(len, lines)), None, lines, file)
    return Jitted(function, options)


def _found_by_name(function: Any) -> Any:
    found: Any = sys.modules.get(getattr(function, "__module__", None) or "")
    for part in getattr(function, "__qualname__", "?").split("."):
        found = getattr(found, part, None)
    return found


def _sources_in_memory(function: Any) -> dict[str, list[str]]:
    """The text of the notebook's functions that this one reaches. Another process has no file for
    them, and the compiler needs their source."""
    sources: dict[str, list[str]] = {}
    seen: set[int] = set()
    pending = [function]
    while pending:
        value = pending.pop()
        if id(value) in seen or not callable(value):
            continue
        seen.add(id(value))
        pending += [getattr(value, name, None) for name in ("__wrapped__", "__func__", "func")]
        if isinstance(value, type) and value.__module__ == "__main__":
            pending += vars(value).values()
        if isinstance(value, types.FunctionType) and value.__module__ == "__main__":
            file = value.__code__.co_filename
            sources[file] = linecache.getlines(file)
        if isinstance(value, types.FunctionType) and not is_installed(value.__code__):
            pending += referents(value)
    return {file: lines for file, lines in sources.items() if lines}
