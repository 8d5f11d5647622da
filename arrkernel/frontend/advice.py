"""Why an object or a call does not compile, and what the user can do about it."""

import collections
from typing import Any

from arrkernel.errors import CompileError

_RANDOM = "random draws run as they are, to give the same numbers; in a loop, draw one array first"
_COLLECTING = "to compile a loop that collects values, make an array first and assign to it"
_OUTSIDE = "keep it out of hot loops"
_BY_MODULE = {
    "numpy.random": _RANDOM,
    "random": _RANDOM,
    "numpy.ma": "use plain arrays, with where= or NaN for the gaps",
    "numpy": f"{_OUTSIDE}, or write it with the functions in docs/numpy.md",
    "pandas": "compute on arrays from .to_numpy()",
    "matplotlib": "plot after the loop, from arrays that it has filled",
}
_BY_TYPE: dict[type, str] = dict.fromkeys([list, dict, set, collections.deque], _COLLECTING)


class Opaque(CompileError):
    """A call of something that is neither the user's Python nor in the library."""

    def __init__(self, function: Any, spelling: str | None = None) -> None:
        spelling = spelling or getattr(function, "__name__", type(function).__name__)
        super().__init__(f"{spelling}() does not compile; {advice_on(function)}")
        self.function = function


def advice_on(thing: Any) -> str:
    """For a function, a method, a class or any other object."""
    if thing is print:
        return "print after the loop, or on few of its trips"
    owner = getattr(thing, "__self__", None) if callable(thing) else thing
    if type(owner) in _BY_TYPE:
        return _BY_TYPE[type(owner)]
    source = thing if callable(thing) and hasattr(thing, "__module__") else type(thing)
    module = f"{source.__module__}."
    advice = next((text for name, text in _BY_MODULE.items() if module.startswith(f"{name}.")), "")
    if hasattr(type(thing), "__array__") and advice in ("", _BY_MODULE["numpy"]):
        return "np.asarray gives a plain array"
    return advice or _OUTSIDE
