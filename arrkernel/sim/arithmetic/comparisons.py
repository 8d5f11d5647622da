"""Comparisons, and choices between values."""

import operator
from collections.abc import Callable
from math import inf

from arrkernel.sim.arithmetic.floats import flush, widen
from arrkernel.sim.arithmetic.vectors import Code, Rules, Vector

RULES = Rules()
_PLAIN = r"[bsu](?:16|32|64)|f32|f64"
_TEST = (
    r"\.(?P<test>(?:eq|ne|lt|le|gt|ge)|(?:lo|ls|hi|hs)(?!.*f\d+$)"
    r"|(?:(?:eq|ne|lt|le|gt|ge)u|num|nan)(?=.*f\d+(?:\.both)?$))"
    r"(?P<logic>\.and|\.or|\.xor)?(?P<ftz>\.ftz)?"
)
_TESTS: dict[str, Callable[[Vector, Vector], Vector]] = {
    "eq": Vector.equals,
    "ne": Vector.differs,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
    "nan": Vector.unordered,
    "num": lambda a, b: ~a.unordered(b),
}


def _compare(code: Code, test: str, logic: str, ftz: str, kind: str) -> list[Vector]:
    """The result, and the one that the opposite comparison would give."""
    a, b = (
        widen(each, kind) if kind.endswith("f16") else flush(each) if ftz else each
        for each in code.read(kind, kind)
    )
    holds = _TESTS[test](a, b) if test in _TESTS else _TESTS[test[:2]](a, b) | a.unordered(b)
    if not logic:
        return [holds, ~holds]
    other = code.read("pred")
    return [getattr(each, f"__{logic}__")(other) for each in (holds, ~holds)]


@RULES("setp", rf"{_TEST}\.(?P<kind>{_PLAIN}|b?f16)(?P<both>\.both)?")
def _set_predicate(code: Code, name: str, both: str, **comparison: str) -> None:
    """`decode` adds `.both` for `setp p|q`."""
    for result in _compare(code, **comparison)[: 2 if both else 1]:
        code.write("pred", result)


@RULES("set", rf"{_TEST}\.(?P<to>u32|s32|f32)\.(?P<kind>{_PLAIN}|b?f16)")
def _set(code: Code, name: str, to: str, **comparison: str) -> None:
    ones = _compare(code, **comparison)[0].as_signed().resize(32)
    code.write(to, ones & 0x3F800000 if to == "f32" else ones)


@RULES("selp", rf"\.(?P<kind>{_PLAIN})")
def _select(code: Code, name: str, kind: str) -> None:
    a, b, condition = code.read(kind, kind, "pred")
    code.write(kind, b.where(condition, a))


@RULES("slct", rf"(?P<ftz>\.ftz)?\.(?P<kind>{_PLAIN})\.(?P<by>s32|f32)")
def _select_by_sign(code: Code, name: str, ftz: str, kind: str, by: str) -> None:
    a, b, sign = code.read(kind, kind, by)
    code.write(kind, b.where((flush(sign) if ftz else sign) >= 0, a))


@RULES(
    "testp", r"\.(?P<test>finite|infinite|number|notanumber|normal|subnormal)\.(?P<kind>f32|f64)"
)
def _classify(code: Code, name: str, test: str, kind: str) -> None:
    size = code.read(kind).call("fabs")
    subnormal = (size > 0.0) & (size < 2.0 ** (-126 if kind == "f32" else -1022))
    classes = {
        "finite": size < inf,
        "infinite": size.equals(inf),
        "number": ~size.is_nan(),
        "notanumber": size.is_nan(),
        "normal": (size < inf) & ~subnormal,  # PTX counts zero as normal.
        "subnormal": subnormal,
    }
    code.write("pred", classes[test])
