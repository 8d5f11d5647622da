"""What `jit` returns: the function, with the compiler in front of it."""

import functools
import types
from collections.abc import Callable
from typing import Any

from arrkernel.runtime.calls import dispatcher_for
from arrkernel.runtime.options import Options
from arrkernel.runtime.pickling import WithSource, imported_as
from arrkernel.runtime.pipeline import warm_up
from arrkernel.runtime.tracebacks import hide_our_frames


class Jitted[**Parameters, Result]:
    """It has the function's name, signature and docstring, binds as a method, and pickles."""

    __slots__ = ("__ark_function__", "__dict__", "__weakref__", "_call", "_options")
    __qualname__: str

    def __init__(self, function: Callable[Parameters, Result], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__ark_function__ = function
        self._options = options
        self._call = dispatcher_for(options, [function]).call
        warm_up()

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return self._call(self.__ark_function__, args, kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Result]:
        return self if instance is None else types.MethodType(self, instance)

    @functools.cached_property
    def __annotations__(self) -> dict[str, Any]:  # type: ignore[override]
        """Evaluated only when asked for, as the function's own are."""
        return getattr(self.__ark_function__, "__annotations__", {})

    def __repr__(self) -> str:
        return f"ark.jit({self.__ark_function__!r})"

    def __reduce__(self) -> Any:
        """A decorated function of a module has given its name to us, and we go by that name."""
        if imported_as(self.__ark_function__) is self:
            return self.__qualname__
        return Jitted, (WithSource(self.__ark_function__), self._options)

    def __deepcopy__(self, memo: object) -> "Jitted[Parameters, Result]":
        return self

    def __copy__(self) -> "Jitted[Parameters, Result]":
        return self
