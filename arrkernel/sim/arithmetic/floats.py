"""Floating-point arithmetic and conversions.

A directed rounding is the host's own: the core sets the mode around the handler. An `.approx`
instruction gives the host's accurate result, which is within the bounds that PTX states.
"""

from collections.abc import Callable
from math import inf

from arrkernel.sim.arithmetic.vectors import Code, Rules, Vector, element_of
from arrkernel.sim.ptx import TYPE_SIZES

RULES = Rules()
FLOAT = r"(?:f32|f64|b?f16(?:x2)?)"
_INTEGER = r"[su](?:8|16|32|64)"
_FLAGS = r"(?P<ftz>\.ftz)?(?P<sat>\.sat)?"
_ROUNDING_MODES = {"rz": 0, "rp": 2, "rm": 3}
_TO_INTEGRAL = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_SHORT_FORMATS = {"f16": (10, 15), "bf16": (7, 127)}  # The bits of the fraction, and the bias.


def flush(a: Vector) -> Vector:
    """Subnormal float32 values become zero. Other types keep theirs."""
    if a.element != "float":
        return a
    return a.where(a.call("fabs") < 2.0**-126, a.like(0.0).call("copysign", a))


def widen(bits: Vector, kind: str) -> Vector:
    """A float of 16 bits as a double."""
    fraction, bias = _SHORT_FORMATS[kind]
    wide = bits.resize(64)
    size, infinity = wide & 0x7FFF, 2 * bias + 1 << fraction
    value = (size << 52 - fraction).cast("bitcast", "double") * 2.0 ** (1023 - bias)
    value = value.where(size.equals(infinity), inf).where(size > infinity, inf - inf)
    return value.where(wide > 0x7FFF, -value)


def narrow(value: Vector, kind: str, rounding: str = "rn") -> Vector:
    """A double as a float of 16 bits. Adding a large number rounds it, in the host's mode."""
    fraction, bias = _SHORT_FORMATS[kind]
    bits, infinity = value.to_bits().as_signed(False), 2 * bias + 1 << fraction
    exponent = (bits >> 52 & 0x7FF).maximum(1024 - bias).minimum(1024 + bias)
    large = (exponent + (52 - fraction) << 52).cast("bitcast", "double").call("copysign", value)
    size = (value + large - large).call("fabs") * 2.0 ** (bias - 1023)
    size = (size.to_bits().as_signed(False) >> 52 - fraction).minimum(infinity)
    if rounding in _ROUNDING_MODES:
        inward = {"rz": value.equals(value), "rp": value < 0, "rm": value > 0}[rounding]
        size = size.where(inward & (value.call("fabs") < inf), size.minimum(infinity - 1))
    return (size | bits >> 63 << 15).where(value.is_nan(), 0x7FFF).resize(16)


def elementwise(kind: str, inputs: list[Vector], compute: Callable[..., Vector]) -> Vector:
    """Apply `compute` to values of any float type, or to both halves of a pair."""
    if kind.endswith("x2"):
        halves = [[(each >> shift).resize(16) for each in inputs] for shift in (0, 16)]
        low, high = (elementwise(kind[:-2], half, compute).resize(32) for half in halves)
        return high << 16 | low
    if kind in _SHORT_FORMATS:
        return narrow(compute(*(widen(each, kind) for each in inputs)), kind)
    return _canonical(compute(*inputs))


def _canonical(a: Vector) -> Vector:
    """A GPU's float32 arithmetic has only one NaN, and its sign is clear."""
    return a.to_bits().where(a.is_nan(), 0x7FFFFFFF) if a.element == "float" else a


def _saturate(a: Vector) -> Vector:
    return a.where(a > 1.0, 1.0).where(~(a > 0.0), 0.0)


def _extreme(a: Vector, b: Vector, name: str) -> Vector:
    """A NaN loses to a number, and -0 is below +0."""
    x, y = a.to_bits(), b.to_bits()
    tie = (x | y if name == "min" else x & y).cast("bitcast", a.element)
    return a.where((b < a if name == "min" else b > a) | a.is_nan(), b).where(a.equals(b), tie)


_OPERATIONS: dict[str, Callable[..., Vector]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a.call("fma", b, c),
    "mad": lambda a, b, c: a.call("fma", b, c),
    "min": lambda a, b: _extreme(a, b, "min"),
    "max": lambda a, b: _extreme(a, b, "max"),
    "rcp": lambda a: a.like(1.0) / a,
    "sqrt": lambda a: a.call("sqrt"),
    "rsqrt": lambda a: a.like(1.0) / a.call("sqrt"),
    "ex2": lambda a: a.call("exp2"),
    "lg2": lambda a: a.call("log2"),
    "sin": lambda a: a.call("sin"),
    "cos": lambda a: a.call("cos"),
    "tanh": lambda a: a.call("tanh"),
}


@RULES(
    " ".join(_OPERATIONS),
    rf"(?P<rounding>\.r[nzmp]|\.approx|\.full)?{_FLAGS}(?P<nan>\.NaN)?\.(?P<kind>{FLOAT})",
)
def _arithmetic(
    code: Code, name: str, rounding: str, ftz: str, sat: str, nan: str, kind: str
) -> None:
    operation = _OPERATIONS[name]
    code.rounding = _ROUNDING_MODES.get(rounding)

    def compute(*inputs: Vector) -> Vector:
        result = operation(*(flush(each) if ftz else each for each in inputs))
        if nan:
            result = result.where(inputs[0].unordered(inputs[-1]), inf - inf)
        result = flush(result) if ftz else result
        return _saturate(result) if sat else result

    inputs = [code.read(kind) for _ in range(operation.__code__.co_argcount)]
    code.write(kind, elementwise(kind, inputs, compute))


@RULES("abs neg", rf"(?P<ftz>\.ftz)?\.(?P<kind>{FLOAT})")
def _sign(code: Code, name: str, ftz: str, kind: str) -> None:
    a = code.read(kind)
    bits = (flush(a) if ftz else a).to_bits()
    sign = 0x80008000 if kind.endswith("x2") else 1 << bits.bits - 1
    code.write(kind, bits ^ sign if name == "neg" else bits & ~sign)


@RULES("copysign", r"\.(?P<kind>f32|f64)")
def _copy_sign(code: Code, name: str, kind: str) -> None:
    sign, size = code.read(kind, kind)
    code.write(kind, size.call("copysign", sign))


def _read_float(code: Code, kind: str, ftz: str) -> Vector:
    a = code.read(kind)
    return widen(a, kind) if kind in _SHORT_FORMATS else flush(a) if ftz else a


@RULES(
    "cvt",
    rf"(?P<rounding>\.r[nzmp]i?)?{_FLAGS}\.(?P<to>f32|f64|b?f16)"
    rf"\.(?P<kind>f32|f64|b?f16|{_INTEGER})",
)
def _to_float(code: Code, name: str, rounding: str, ftz: str, sat: str, to: str, kind: str) -> None:
    code.rounding = _ROUNDING_MODES.get(rounding)
    element = "double" if to in _SHORT_FORMATS else element_of(to)
    if kind[0] in "su":
        integer = code.read(kind)
        a = integer.cast("sitofp" if integer.signed else "uitofp", element)
        # Some hosts convert an unsigned zero by a subtraction, which rounds down to -0. LLVM
        # assumes the default rounding and would drop a `fabs`.
        if not integer.signed and rounding == "rm":
            a = code.opaque(a).call("fabs")
    else:
        a = _read_float(code, kind, ftz)
        a = a.call(_TO_INTEGRAL[rounding]) if rounding in _TO_INTEGRAL else a
        a = a.cast("fpext" if element == "double" else "fptrunc", element)
        a = flush(a) if ftz else a
    a = _saturate(a) if sat else a
    code.write(to, narrow(a, to, rounding) if to in _SHORT_FORMATS else _canonical(a))


@RULES("cvt", r"\.(?P<rounding>rn|rz)\.(?P<to>b?f16)x2\.f32")
def _to_pair(code: Code, name: str, rounding: str, to: str) -> None:
    code.rounding = _ROUNDING_MODES.get(rounding)
    inputs = code.read("f32", "f32")
    high, low = (narrow(each.cast("fpext", "double"), to, rounding).resize(32) for each in inputs)
    code.write("b32", high << 16 | low)


@RULES("cvt", rf"\.(?P<rounding>r[nzmp]i){_FLAGS}\.(?P<to>{_INTEGER})\.(?P<kind>f32|f64|b?f16)")
def _to_integer(
    code: Code, name: str, rounding: str, ftz: str, sat: str, to: str, kind: str
) -> None:
    """The result is clamped. A NaN gives zero, or the top bit if either type has 64 bits."""
    a = _read_float(code, kind, ftz).call(_TO_INTEGRAL[rounding])
    bits, signed = 8 * TYPE_SIZES[to], to[0] == "s"
    low, high = -(2 ** (bits - 1)) if signed else 0, 2 ** (bits - signed)
    safe = a.where(~((a >= low) & (a < high)), 0.0)
    result = safe.cast("fptosi" if signed else "fptoui", f"i{bits}")
    result = result.where(a < low, low).where(a >= high, high - 1)
    code.write(to, result.where(a.is_nan(), 2 ** (bits - 1) if bits == 64 or kind == "f64" else 0))


@RULES("cvt", rf"(?P<sat>\.sat)?\.(?P<to>{_INTEGER})\.(?P<kind>{_INTEGER})")
def _between_integers(code: Code, name: str, sat: str, to: str, kind: str) -> None:
    a, bits, signed = code.read(kind), 8 * TYPE_SIZES[to], to[0] == "s"
    if sat and a.signed and (not signed or bits < a.bits):
        a = a.maximum(-(2 ** (bits - 1)) if signed else 0)
    if sat and bits - signed < a.bits - a.signed:
        a = a.minimum(2 ** (bits - signed) - 1)
    code.write(to, a.resize(bits))
