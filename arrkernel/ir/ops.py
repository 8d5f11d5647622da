"""The primitive scalar ops. Each is one record: its meaning, its spellings and its derivative.

Operands share one dtype, which is the result's too, except in comparisons, `select` and the two
casts. Integers wrap. Anything that can be built from these (floor division, safe shifts, complex
arithmetic) is built from these, once, in the library.

A spelling maps dtype kinds to a template in which `{0}` is the first operand. In CUDA, `{f}` is
the "f" of a float32 function's name. In LLVM, `{t}` is the operands' type, `@name` is a call of
that intrinsic overloaded on it, and MATH a call of our own vector math library.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

MATH = "math"


@dataclass(frozen=True)
class ScalarOp:
    reference: Callable[..., Any]  # On NumPy scalars.
    cuda: Mapping[str, str] = field(default_factory=dict)
    llvm: Mapping[str, str] = field(default_factory=dict)
    # Given the result and the operands as `Term`s, the derivative by each operand.
    slopes: Callable[..., tuple[Any, ...]] | None = None
    cost: int = 1  # Roughly, in additions.
    commutes: bool = False
    compares: bool = False

    def spelling(self, language: str, dtype: np.dtype) -> str:
        spellings = self.cuda if language == "cuda" else self.llvm
        return next(text for kinds, text in spellings.items() if dtype.kind in kinds)


def _infix(reference: Any, symbol: str, llvm: Mapping[str, str], **rest: Any) -> ScalarOp:
    instructions = {kinds: name + " {t} {0}, {1}" for kinds, name in llvm.items()}
    return ScalarOp(reference, {"".join(llvm): f"{{0}} {symbol} {{1}}"}, instructions, **rest)


def _compare(reference: Any, symbol: str, signed: str, unsigned: str, real: str) -> ScalarOp:
    llvm = {"i": f"icmp {signed}", "ub": f"icmp {unsigned}", "f": f"fcmp {real}"}
    return _infix(reference, symbol, llvm, compares=True, commutes=signed == unsigned)


def _function(
    reference: Any, name: str, slopes: Any, llvm: str = MATH, cost: int = 20, arity: int = 1
) -> ScalarOp:
    operands = ", ".join(f"{{{number}}}" for number in range(arity))
    return ScalarOp(reference, {"f": f"{name}{{f}}({operands})"}, {"f": llvm}, slopes, cost)


def _rounding(reference: Any, name: str, intrinsic: str) -> ScalarOp:
    return _function(reference, name, lambda y, x: (0,), f"@llvm.{intrinsic}", cost=1)


def _extremum(reference: Any, name: str) -> ScalarOp:
    """NaN wins, as in NumPy. Which of two zeros wins is unspecified. Ties share the slope."""

    def slopes(y: Any, a: Any, b: Any) -> tuple[Any, ...]:
        share = a.eq(b).select(y.like(0.5), a.eq(y).select(y.like(1), y.like(0)))
        return share, 1 - share

    cuda = {"iu": name + "({0}, {1})", "f": name + "imum({0}, {1})"}
    llvm = {"i": f"@llvm.s{name}", "u": f"@llvm.u{name}", "f": f"@llvm.{name}imum"}
    return ScalarOp(reference, cuda, llvm, slopes, commutes=True)


def _from_math(function: Callable[[float], float], at_pole: Callable[[Any], float]) -> Any:
    def reference(x: Any) -> Any:
        try:
            return x.dtype.type(function(x))
        except (ValueError, OverflowError):
            return x.dtype.type(at_pole(x))

    return reference


def _quotient(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _fused(a: Any, b: Any, c: Any) -> Any:
    return a.dtype.type(np.longdouble(a) * b + c)


def _power(x: Any, p: Any) -> Any:
    """On arrays, since for a scalar exponent of 0.5 NumPy takes a square root, and C does not."""
    return np.power([x, x], [p, p])[0]


def _power_slopes(y: Any, x: Any, p: Any) -> tuple[Any, ...]:
    by_base = p.eq(0).select(y.like(0), p * x.op("pow", p - 1))
    return by_base, x.eq(0).select(y.like(0), y * x.op("log"))


def _sign(x: Any) -> Any:
    return (x > 0).select(x.like(1), (x < 0).select(x.like(-1), x.like(0)))


def _digamma(x: Any) -> Any:
    """Reflected to the right half, shifted up by ten, then the asymptotic series."""
    near = (x < 0.5).select(1 - x, x)
    far = near + 10
    w = 1 / (far * far)
    series = w * (1 / 12 - w * (1 / 120 - w * (1 / 252 - w * (1 / 240 - w / 132))))
    right = far.op("log") - 0.5 / far - series - sum(1 / (near + k) for k in range(10))
    return (x < 0.5).select(right - math.pi / (math.pi * x).op("tan"), right)


def _bell(x: Any) -> Any:
    return 2 / math.sqrt(math.pi) * (-x * x).op("exp")


_LN2, _LN10 = math.log(2), math.log(10)

OPS: dict[str, ScalarOp] = {
    "add": _infix(
        np.add, "+", {"iu": "add", "f": "fadd"}, slopes=lambda y, a, b: (1, 1), commutes=True
    ),
    "sub": _infix(np.subtract, "-", {"iu": "sub", "f": "fsub"}, slopes=lambda y, a, b: (1, -1)),
    "mul": _infix(
        np.multiply, "*", {"iu": "mul", "f": "fmul"}, slopes=lambda y, a, b: (b, a), commutes=True
    ),
    # A term of a matrix product: the one multiplication that may fuse with the sum that takes it.
    "dot_mul": _infix(
        np.multiply, "*", {"f": "fmul contract"}, slopes=lambda y, a, b: (b, a), commutes=True
    ),
    "div": _infix(np.divide, "/", {"f": "fdiv"}, slopes=lambda y, a, b: (1 / b, -y / b), cost=6),
    # C's truncating division. The divisor is never 0, nor -1 under the most negative number.
    "quot": _infix(_quotient, "/", {"i": "sdiv", "u": "udiv"}, cost=8),
    "rem": _infix(np.fmod, "%", {"i": "srem", "u": "urem"}, cost=8),
    "neg": ScalarOp(
        np.negative, {"iuf": "-{0}"}, {"iu": "sub {t} zeroinitializer, {0}", "f": "fneg {t} {0}"},
        lambda y, x: (-1,),
    ),
    "abs": _function(np.abs, "fabs", lambda y, x: (_sign(x),), "@llvm.fabs", cost=1),
    "min": _extremum(np.minimum, "min"),
    "max": _extremum(np.maximum, "max"),
    "and": _infix(np.bitwise_and, "&", {"biu": "and"}, commutes=True),
    "or": _infix(np.bitwise_or, "|", {"biu": "or"}, commutes=True),
    "xor": _infix(np.bitwise_xor, "^", {"biu": "xor"}, commutes=True),
    "not": ScalarOp(np.invert, {"b": "!{0}", "iu": "~{0}"}, {"biu": "xor {t} {0}, {ones}"}),
    # The amount is below the width, or the result is not used.
    "shl": _infix(np.left_shift, "<<", {"iu": "shl"}),
    "shr": _infix(np.right_shift, ">>", {"i": "ashr", "u": "lshr"}),
    "popcount": ScalarOp(
        lambda x: x.dtype.type(np.bitwise_count(x)), {"u": "__popcll({0})"}, {"u": "@llvm.ctpop"}
    ),
    "eq": _compare(np.equal, "==", "eq", "eq", "oeq"),
    "ne": _compare(np.not_equal, "!=", "ne", "ne", "une"),
    "lt": _compare(np.less, "<", "slt", "ult", "olt"),
    "le": _compare(np.less_equal, "<=", "sle", "ule", "ole"),
    # Back ends spell the next three, which mix dtypes. A cast is C's, to the result's dtype: a
    # float that does not fit an integer gives an arbitrary value, and any nonzero value is true.
    "select": ScalarOp(lambda condition, yes, no: yes if condition else no),
    "cast": ScalarOp(np.generic.astype, slopes=lambda y, x: (1,)),
    "bitcast": ScalarOp(np.generic.view, cost=0),
    "floor": _rounding(np.floor, "floor", "floor"),
    "ceil": _rounding(np.ceil, "ceil", "ceil"),
    "trunc": _rounding(np.trunc, "trunc", "trunc"),
    "rint": _rounding(np.rint, "rint", "roundeven"),
    "sqrt": _function(np.sqrt, "sqrt", lambda y, x: (0.5 / y,), "@llvm.sqrt", cost=6),
    "fma": _function(_fused, "fma", lambda y, a, b, c: (b, a, 1), "@llvm.fma", cost=1, arity=3),
    "copysign": _function(
        np.copysign, "copysign", lambda y, a, b: (_sign(a) * y.like(1).op("copysign", b), 0),
        "@llvm.copysign", cost=1, arity=2,
    ),
    "exp": _function(np.exp, "exp", lambda y, x: (y,)),
    "exp2": _function(np.exp2, "exp2", lambda y, x: (y * _LN2,)),
    "expm1": _function(np.expm1, "expm1", lambda y, x: (x.op("exp"),)),
    "log": _function(np.log, "log", lambda y, x: (1 / x,)),
    "log2": _function(np.log2, "log2", lambda y, x: (1 / (x * _LN2),)),
    "log10": _function(np.log10, "log10", lambda y, x: (1 / (x * _LN10),)),
    "log1p": _function(np.log1p, "log1p", lambda y, x: (1 / (1 + x),)),
    "sin": _function(np.sin, "sin", lambda y, x: (x.op("cos"),)),
    "cos": _function(np.cos, "cos", lambda y, x: (-x.op("sin"),)),
    "tan": _function(np.tan, "tan", lambda y, x: (1 + y * y,)),
    "arcsin": _function(np.arcsin, "asin", lambda y, x: (1 / ((1 - x) * (1 + x)).op("sqrt"),)),
    "arccos": _function(np.arccos, "acos", lambda y, x: (-1 / ((1 - x) * (1 + x)).op("sqrt"),)),
    "arctan": _function(np.arctan, "atan", lambda y, x: (1 / (1 + x * x),)),
    "arctan2": _function(
        np.arctan2, "atan2", lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)), arity=2
    ),
    "sinh": _function(np.sinh, "sinh", lambda y, x: (x.op("cosh"),)),
    "cosh": _function(np.cosh, "cosh", lambda y, x: (x.op("sinh"),)),
    "tanh": _function(np.tanh, "tanh", lambda y, x: ((1 - y) * (1 + y),)),
    "arcsinh": _function(np.arcsinh, "asinh", lambda y, x: (1 / x.op("hypot", 1),)),
    "arccosh": _function(np.arccosh, "acosh", lambda y, x: (1 / ((x - 1) * (x + 1)).op("sqrt"),)),
    "arctanh": _function(np.arctanh, "atanh", lambda y, x: (1 / ((1 - x) * (1 + x)),)),
    "pow": _function(_power, "pow", _power_slopes, cost=50, arity=2),
    "cbrt": _function(np.cbrt, "cbrt", lambda y, x: (1 / (3 * y * y),)),
    "hypot": _function(np.hypot, "hypot", lambda y, a, b: (a / y, b / y), arity=2),
    "fmod": _function(np.fmod, "fmod", lambda y, a, b: (1, ((y - a) / b).op("rint")), arity=2),
    "nextafter": _function(np.nextafter, "nextafter", lambda y, a, b: (1, 0), arity=2),
    "erf": _function(_from_math(math.erf, float), "erf", lambda y, x: (_bell(x),)),
    "erfc": _function(_from_math(math.erfc, float), "erfc", lambda y, x: (-_bell(x),)),
    "gamma": _function(
        _from_math(math.gamma, lambda x: math.nan if x <= -1 else math.copysign(math.inf, x)),
        "tgamma", lambda y, x: (y * _digamma(x),), cost=50,
    ),
    "lgamma": _function(
        _from_math(math.lgamma, lambda x: math.inf), "lgamma", lambda y, x: (_digamma(x),), cost=50
    ),
}  # fmt: skip


def evaluate(op: str, dtype: np.dtype, operands: list[Any]) -> Any:
    """Apply an op to NumPy scalars. The caller silences NumPy's floating-point warnings."""
    if op == "cast":
        return operands[0].astype(dtype)
    if op == "bitcast":
        return operands[0].view(dtype)
    return OPS[op].reference(*operands)
