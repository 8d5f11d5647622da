"""PTX's instructions on registers, each as a small native function on a whole warp.

PTX has tens of thousands of forms and a kernel uses a few dozen, so a form is compiled when it is
first met. It is then shared by all kernels, and kept in the disk cache.
"""

import re
from functools import cache
from typing import NamedTuple

from arrkernel.cpu import engine
from arrkernel.sim.arithmetic import atomics, comparisons, floats, integers
from arrkernel.sim.arithmetic.vectors import Code, Rule
from arrkernel.sim.ptx import InvalidPtx

_RULES = [*integers.RULES, *floats.RULES, *comparisons.RULES]


class Form(NamedTuple):
    """The PTX types of an instruction's operands, and its rounding mode as LLVM numbers it."""

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    reads_carry: bool
    writes_carry: bool
    rounding: int | None


@cache
def form(opcode: str) -> Form:
    code = _generate(opcode, _RULES, Code())
    carries = code.reads_carry, code.writes_carry
    return Form(tuple(code.outputs), tuple(code.inputs), *carries, code.rounding)


@cache
def handler(opcode: str, output_sizes: tuple[int, ...], input_sizes: tuple[int, ...]) -> int:
    """The address of `f(frame, operands, lanes)`, for registers of these sizes."""
    return _compiled(_generate(opcode, _RULES, Code(output_sizes, input_sizes)).text())["handler"]


@cache
def combiner(opcode: str) -> int:
    """The address of `f(old, a, b)`, which gives the new value of an atomic such as `add.u32`."""
    return _compiled(_generate(opcode, atomics.RULES, atomics.ScalarCode()).text())["handler"]


def _generate(opcode: str, rules: list[Rule], code: Code) -> Code:
    name, dot, rest = opcode.partition(".")
    for rule in rules:
        if name in rule.names and (match := re.fullmatch(rule.pattern, dot + rest)):
            parts = {key: (value or "").lstrip(".") for key, value in match.groupdict().items()}
            rule.generate(code, name, **parts)
            return code
    raise InvalidPtx(f"the instruction {opcode[:60]} is not known")


@cache
def _compiled(text: str) -> engine.Library:
    return engine.load(text, ["handler"], effort=engine.Effort.LIGHT)
