"""NumPy's semantics, and those of Python's numbers, written on the IR.

The front end evaluates statements, and asks this package about everything to do with values.
Nearly all of that is `call`, which knows its functions by object: NumPy's, `math`'s, the numeric
builtins, the combinators, and the `operator` module's, which stand for Python's own syntax.

`values` says what values look like at compile time, `lazy` how array functions are written, and
`table` lists them all. Each function emits its own sweeps; the optimiser fuses them.
"""

from arrkernel.library.arguments import to_index
from arrkernel.library.attributes import attribute, set_attribute
from arrkernel.library.context import Context, WouldRaise
from arrkernel.library.lazy import copy
from arrkernel.library.mapping import vectorized
from arrkernel.library.numbers import choose, either, parts_of
from arrkernel.library.operators import truth
from arrkernel.library.sequences import item, length, unpack
from arrkernel.library.table import call, knows
from arrkernel.library.values import (
    DTYPES,
    NUMBERS,
    Buffer,
    Either,
    Letter,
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
    "Letter",
    "Method",
    "Range",
    "Scalar",
    "Symbolic",
    "Tensor",
    "WouldRaise",
    "attribute",
    "call",
    "choose",
    "copy",
    "either",
    "is_known",
    "is_number",
    "item",
    "knows",
    "length",
    "parts_of",
    "python_int",
    "real_dtype",
    "scalar",
    "set_attribute",
    "to_index",
    "truth",
    "type_of",
    "unpack",
    "vectorized",
]
