"""Integer arithmetic, logic, and moves."""

from arrkernel.sim.arithmetic.vectors import Code, Rules, Vector
from arrkernel.sim.ptx import TYPE_SIZES

RULES = Rules()
_INTEGER = r"\.(?P<kind>[su](?:16|32|64))"
_WORD = r"\.(?P<kind>[su](?:32|64))"
_BITS = r"\.(?P<kind>b(?:32|64))"


@RULES("mov", r"\.(?P<kind>pred|[bsu](?:8|16|32|64)|f32|f64)")
def _move(code: Code, name: str, kind: str) -> None:
    code.write(kind, code.read(kind))


@RULES("mov", r"\.(?P<kind>b16|b32|b64)\.(?P<direction>pack|unpack)\.(?P<count>2|4)")
def _repack(code: Code, name: str, kind: str, direction: str, count: str) -> None:
    """`mov.b64 d, {a, b}` and the reverse, which `decode` spells `mov.b64.pack.2`."""
    bits = max(8, 8 * TYPE_SIZES[kind] // int(count))
    shifts = range(0, 8 * TYPE_SIZES[kind], bits)
    if direction == "unpack":
        whole = code.read(kind)
        for shift in shifts:
            code.write(f"b{bits}", (whole >> shift).resize(bits))
    else:
        whole, *rest = (code.read(f"b{bits}").resize(shifts.stop) << shift for shift in shifts)
        code.write(kind, sum(rest, whole))


def _add(code: Code, a: Vector, b: Vector, kind: str, mode: tuple[bool, bool, bool]) -> None:
    subtract, carry_in, carry_out = mode
    a, b = a.as_signed(False), b.as_signed(False)
    result = a - b if subtract else a + b
    carry = a < b if subtract else result < a
    if carry_in:
        one = code.read_carry().resize(a.bits)
        carry |= result < one if subtract else result + one < result
        result = result - one if subtract else result + one
    code.write(kind, result)
    if carry_out:
        code.write_carry(carry)


@RULES("add sub addc subc", rf"(?P<carry>\.cc)?{_INTEGER}")
def _add_or_subtract(code: Code, name: str, carry: str, kind: str) -> None:
    a, b = code.read(kind, kind)
    _add(code, a, b, kind, (name.startswith("sub"), name.endswith("c"), bool(carry)))


@RULES("add sub", r"\.sat\.s32")
def _saturating(code: Code, name: str) -> None:
    a, b = code.read("s32", "s32")
    code.write("s32", a.call(f"s{name}.sat", b))


def _high_product(a: Vector, b: Vector) -> Vector:
    if a.bits < 64:
        return (a.resize(2 * a.bits) * b.resize(2 * a.bits) >> a.bits).resize(a.bits)
    x, y, low = a.as_signed(False), b.as_signed(False), 2**32 - 1
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    other = (x & low) * (y >> 32) + (middle & low)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + (other >> 32)
    return high - (a >> 63 & b) - (b >> 63 & a) if a.signed else high


@RULES("mul mad madc", rf"\.(?P<part>lo|hi|wide(?!\..64))(?P<carry>\.cc)?{_INTEGER}")
def _multiply(code: Code, name: str, part: str, carry: str, kind: str) -> None:
    a, b = code.read(kind, kind)
    if part == "wide":
        a, b, kind = a.resize(2 * a.bits), b.resize(2 * a.bits), f"{kind[0]}{2 * a.bits}"
    product = _high_product(a, b) if part == "hi" else a * b
    if name == "mul":
        code.write(kind, product)
    else:
        _add(code, product, code.read(kind), kind, (False, name == "madc", bool(carry)))


@RULES("mul24 mad24", r"\.(?P<part>lo|hi)\.(?P<kind>[su]32)")
def _multiply_24(code: Code, name: str, part: str, kind: str) -> None:
    a, b = ((each << 8 >> 8).resize(64) for each in code.read(kind, kind))
    product = (a * b >> (16 if part == "hi" else 0)).resize(32)
    code.write(kind, product + code.read(kind) if name == "mad24" else product)


@RULES("div rem", _INTEGER)
def _divide(code: Code, name: str, kind: str) -> None:
    """Division by zero does not trap on a GPU. Its result is unspecified: here, all ones."""
    a, b = code.read(kind, kind)
    by_zero = b.equals(0)
    b = b.where(by_zero, 1)
    if a.signed:
        b = b.where(a.equals(2 ** (a.bits - 1)) & b.equals(-1), 1)
    code.write(kind, (a / b if name == "div" else a % b).where(by_zero, -1))


@RULES("abs neg", r"\.(?P<kind>s16|s32|s64)")
def _sign(code: Code, name: str, kind: str) -> None:
    a = code.read(kind)
    code.write(kind, -a if name == "neg" else a.where(a < 0, -a))


def _combine(name: str, a: Vector, b: Vector, relu: str) -> Vector:
    result = a + b if name == "add" else a.minimum(b) if name == "min" else a.maximum(b)
    return result.maximum(0) if relu else result


@RULES("min max", rf"(?P<before>\.relu)?{_INTEGER}(?P<after>\.relu)?")
def _extreme(code: Code, name: str, before: str, kind: str, after: str) -> None:
    a, b = code.read(kind, kind)
    code.write(kind, _combine(name, a, b, before or after))


def _parts(a: Vector, bits: int) -> list[Vector]:
    return [(a >> shift).resize(bits).resize(32) for shift in range(0, 32, bits)]


@RULES("add min max", r"(?P<before>\.relu)?\.(?P<sign>[su])16x2(?P<after>\.relu)?")
def _on_pairs(code: Code, name: str, before: str, sign: str, after: str) -> None:
    pairs = zip(*(_parts(each, 16) for each in code.read(f"{sign}32", f"{sign}32")))
    low, high = (_combine(name, a, b, before or after) for a, b in pairs)
    code.write("b32", high << 16 | low & 0xFFFF)


@RULES("vabsdiff2 vabsdiff4", r"\.[su]32\.(?P<kind>[su]32)\.(?P=kind)(?P<add>\.add)?")
def _differences_of_parts(code: Code, name: str, kind: str, add: str) -> None:
    left, right, start = code.read(kind, kind, "b32")
    bits = 32 // int(name[-1])
    sizes = [a.maximum(b) - a.minimum(b) for a, b in zip(_parts(left, bits), _parts(right, bits))]
    packed = (size << bits * index for index, size in enumerate(sizes))
    code.write("b32", sum(sizes, start) if add else sum(packed, start.like(0)))


@RULES("sad", _INTEGER)
def _absolute_difference(code: Code, name: str, kind: str) -> None:
    a, b, c = code.read(kind, kind, kind)
    code.write(kind, a.maximum(b) - a.minimum(b) + c)


@RULES("dp4a dp2a", r"(?P<half>\.lo|\.hi)?\.(?P<left>[su]32)\.(?P<right>[su]32)")
def _dot_product(code: Code, name: str, half: str, left: str, right: str) -> None:
    a, b, total = code.read(left, right, "b32")
    count = int(name[2])
    for index in range(count):
        byte = index + 2 * (half == "hi")
        x = (a >> 32 // count * index).resize(32 // count).resize(32)
        total += x * (b >> 8 * byte).resize(8).resize(32)
    code.write("b32", total)


@RULES("and or xor not", r"\.(?P<kind>pred|b16|b32|b64)")
def _logic(code: Code, name: str, kind: str) -> None:
    a = code.read(kind)
    code.write(kind, ~a if name == "not" else getattr(a, f"__{name}__")(code.read(kind)))


@RULES("cnot", r"\.(?P<kind>b16|b32|b64)")
def _is_zero(code: Code, name: str, kind: str) -> None:
    a = code.read(kind)
    code.write(kind, a.equals(0).resize(a.bits))


@RULES("lop3", r"\.b32")
def _lookup_logic(code: Code, name: str) -> None:
    a, b, c, table = code.read("b32", "b32", "b32", "b32")
    result = a.like(0)
    for row in range(8):
        matches = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result |= matches & -(table >> row & 1)
    code.write("b32", result)


def _shift(a: Vector, amount: Vector, left: bool) -> Vector:
    """PTX clamps the amount, where LLVM would give poison."""
    clamped = amount.minimum(a.bits - 1).resize(a.bits)
    shifted = a << clamped if left else a >> clamped
    return shifted if a.signed and not left else shifted.where(amount >= a.bits, 0)


def _low_ones(like: Vector, count: Vector) -> Vector:
    return ~_shift(like.like(-1), count, left=True)


@RULES("shl shr", r"\.(?P<kind>[bsu](?:16|32|64))")
def _shift_by(code: Code, name: str, kind: str) -> None:
    a, amount = code.read(kind, "u32")
    code.write(kind, _shift(a, amount, name == "shl"))


@RULES("shf", r"\.(?P<direction>l|r)\.(?P<mode>clamp|wrap)\.b32")
def _funnel_shift(code: Code, name: str, direction: str, mode: str) -> None:
    low, high, amount = (each.resize(64) for each in code.read("b32", "b32", "u32"))
    amount = amount.minimum(32) if mode == "clamp" else amount & 31
    both = high << 32 | low
    code.write("b32", (both << amount >> 32 if direction == "l" else both >> amount).resize(32))


def _leading_zeros(a: Vector) -> Vector:
    return a.call("ctlz", flag=", i1 false").resize(32)


@RULES("popc clz", _BITS)
def _count_bits(code: Code, name: str, kind: str) -> None:
    a = code.read(kind)
    code.write("u32", a.call("ctpop").resize(32) if name == "popc" else _leading_zeros(a))


@RULES("brev", _BITS)
def _reverse_bits(code: Code, name: str, kind: str) -> None:
    code.write(kind, code.read(kind).call("bitreverse"))


@RULES("bfind", rf"(?P<as_shift>\.shiftamt)?{_WORD}")
def _find_top_bit(code: Code, name: str, as_shift: str, kind: str) -> None:
    a = code.read(kind)
    a = a.where(a < 0, ~a)
    zeros = _leading_zeros(a)
    code.write(
        "u32", (zeros if as_shift else zeros.like(a.bits - 1) - zeros).where(a.equals(0), -1)
    )


@RULES("fns", r"\.b32")
def _find_nth_bit(code: Code, name: str) -> None:
    mask, base, offset = code.read("b32", "u32", "s32")
    downward, base = offset < 0, base & 31
    candidates = mask.where(downward, mask.call("bitreverse")) >> base.where(downward, base ^ 31)
    candidates = candidates.where(offset.equals(0), candidates & 1)
    skipped = offset.where(downward, -offset) - 1
    for turn in range(32):
        candidates = candidates.where(skipped > turn, candidates & candidates - 1)
    distance = candidates.call("cttz", flag=", i1 false")
    found = (base + distance).where(downward, base - distance)
    code.write("b32", found.where(candidates.equals(0), -1))


@RULES("bfe", _WORD)
def _extract_field(code: Code, name: str, kind: str) -> None:
    a, start, length = code.read(kind, "u32", "u32")
    start, length = start & 255, length & 255
    ones = _low_ones(a, length)
    field = _shift(a, start, left=False) & ones
    if a.signed:
        negative = (_shift(a, start + length - 1, left=False) & 1).differs(0) & length.differs(0)
        field = field.where(negative, field | ~ones)
    code.write(kind, field)


@RULES("bfi", _BITS)
def _insert_field(code: Code, name: str, kind: str) -> None:
    field, a, start, length = code.read(kind, kind, "u32", "u32")
    place = _shift(_low_ones(a, length & 255), start & 255, left=True)
    code.write(kind, a & ~place | _shift(field, start & 255, left=True) & place)


@RULES("bmsk", r"\.(?P<mode>clamp|wrap)\.b32")
def _bit_mask(code: Code, name: str, mode: str) -> None:
    start, length = (each & 31 if mode == "wrap" else each for each in code.read("u32", "u32"))
    code.write("b32", _shift(_low_ones(start, length), start, left=True))


@RULES("szext", r"\.(?P<mode>clamp|wrap)\.(?P<kind>[su]32)")
def _extend_from(code: Code, name: str, mode: str, kind: str) -> None:
    a, length = code.read(kind, "u32")
    length = length & 31 if mode == "wrap" else length.minimum(32)
    spare = length.like(32) - length
    code.write(kind, _shift(_shift(a, spare, left=True), spare, left=False))


@RULES("prmt", r"\.b32")
def _permute_bytes(code: Code, name: str) -> None:
    a, b, selectors = code.read("b32", "b32", "b32")
    source, result = b.resize(64) << 32 | a.resize(64), a.like(0)
    for index in range(4):
        selector = selectors >> 4 * index
        byte = (source >> ((selector & 7) << 3).resize(64)).resize(32) & 255
        result |= byte.where((selector & 8).differs(0), (byte >> 7) * 255) << 8 * index
    code.write("b32", result)
