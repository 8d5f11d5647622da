"""NumPy's semantics, and those of Python's numbers, written on the IR.

The front end evaluates statements, and asks this package about everything to do with values.
Nearly all of that is `call`, which knows its functions by object: NumPy's, `math`'s, the numeric
builtins, the combinators, and the `operator` module's, which stand for Python's own syntax.
"""

from arrkernel.library.context import Context, WouldRaise
from arrkernel.library.values import (
    DTYPES,
    NUMBERS,
    Buffer,
    Either,
    Method,
    Range,
    Scalar,
    Symbolic,
    Tensor,
    is_known,
    is_number,
    python_int,
    real_dtype,
    scalar,
    type_of,
)

__all__ = [
    "DTYPES",
    "NUMBERS",
    "Buffer",
    "Context",
    "Either",
    "Method",
    "Range",
    "Scalar",
    "Symbolic",
    "Tensor",
    "WouldRaise",
    "is_known",
    "is_number",
    "python_int",
    "real_dtype",
    "scalar",
    "type_of",
]
