"""Strings as sequences of letters, for the likes of edit distances and alignments.

A string is known when compiling. Its letter at a run-time position is a code point, read from an
array of them.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from arrkernel.errors import CompileError
from arrkernel.ir import FALSE, INT64, Atom, Const
from arrkernel.library.context import Context
from arrkernel.library.memory import load
from arrkernel.library.values import Letter, python_int


@lru_cache(maxsize=16)
def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4").astype(np.int32)


def letter_at(ctx: Context, text: str, at: Atom) -> Letter:
    return Letter(load(ctx.b, ctx.given_array(_code_points(text)), [at]).cast(INT64).atom)


def _code_of(value: Any) -> Atom | None:
    if isinstance(value, Letter):
        return value.code
    return Const(ord(value)) if isinstance(value, str) and len(value) == 1 else None


def is_letter(ctx: Context, letter: Letter, other: Any) -> Atom:
    """`letter == other`."""
    code = _code_of(other)
    return FALSE if code is None else ctx.b.op("eq", letter.code, code)


def ordinal(ctx: Context, value: Any, /) -> Any:
    if (code := _code_of(value)) is None:
        raise CompileError("ord compiles for a string of one character")
    return python_int(code)
