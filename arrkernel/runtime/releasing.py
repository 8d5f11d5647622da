"""Letting go of a cell's old results before its new ones are made.

Python frees each old array as it assigns the new one. A region makes all its results first, so
running a cell again would hold two of each. If the region cannot fail and is soon over, the old
ones go beforehand. Should it be interrupted, Python finishes it, so that no variable is lost.
"""

import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from arrkernel import ir
from arrkernel.frontend.interface import MISS, UNBOUND
from arrkernel.frontend.names import usage_of_block
from arrkernel.frontend.peaks import LARGE
from arrkernel.runtime.frames import Frame
from arrkernel.runtime.regions import Stretch
from arrkernel.runtime.runs import Run
from arrkernel.runtime.variants import Declined

_LONGEST_FINISH = 1.0  # Seconds, as estimated for Python.


def enter_frugally(stretch: Stretch, frame: Frame, run: Run) -> Any:
    """Call the stretch's entry."""
    variant, namespace = stretch.variant, frame.namespace
    given = frame.entry_arguments(stretch.variables)
    names = [name for name in variant.overwritten if _is_large(namespace.get(name))]
    if not names or not _is_safe(stretch, variant.arguments(given), run):
        return variant.entry(*given)
    namespace.update(dict.fromkeys(names))
    before = {n: namespace.get(n, UNBOUND) for n in usage_of_block(stretch.region.body).binds}
    try:
        return variant.entry(*given)
    except Declined:
        raise
    except BaseException:
        namespace.update({name: old for name, old in before.items() if old is not UNBOUND})
        frame.run(stretch.twin)
        raise


def _is_large(value: Any) -> bool:
    return type(value) is np.ndarray and value.nbytes >= LARGE


def _is_safe(stretch: Stretch, arguments: Sequence[Any], run: Run) -> bool:
    """Whether the program is sure to succeed, and Python could soon do the same."""
    variant = stretch.variant
    if arguments is MISS or variant.worth.python_seconds(arguments) > _LONGEST_FINISH:
        return False
    program = variant.admit(run, arguments).stages.program
    if ir.effects(program).checks or ir.written_params(program):
        return False
    statements = [*ir.walk(program)]
    if any(isinstance(s, ir.Loop) and not isinstance(s.trips, ir.Const) for s in statements):
        return False
    numbers = {p: ir.Const(int(x)) for p, x in zip(program.params, arguments) if _is_size(p)}
    arrays = [statement.array for statement in statements if isinstance(statement, ir.Alloc)]
    needed = ir.total(ir.product(array.shape) * array.dtype.itemsize for array in arrays)
    size = needed.substitute(numbers)
    return isinstance(size, ir.Const) and _has_room_for(size.value)


def _is_size(param: Any) -> bool:
    return isinstance(param, ir.Var) and param.dtype == ir.INT64


def _has_room_for(size: int) -> bool:
    """Asking the system for addresses touches no memory."""
    try:
        mmap.mmap(-1, max(size, 1)).close()
    except (OSError, OverflowError):
        return False
    return True
