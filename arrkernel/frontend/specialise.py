"""The two ways into the partial evaluator."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from arrkernel.frontend.interface import History, Region, Specialisation, Unsupported


def specialise_region(
    region: Region, namespace: dict[str, Any], values: Sequence[Any], history: History
) -> Specialisation:
    """Compile a region for this namespace and these values of its locals."""
    raise Unsupported("the evaluator is not written yet")


def specialise_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], history: History
) -> Specialisation:
    """Compile a whole call. Its entry is `entry(function, args, kwargs)`, and returns the result."""
    raise Unsupported("the evaluator is not written yet")
