"""Moving values between lanes, and masks. Where a mask may be `None`, that means all lanes."""

from collections.abc import Iterable, Sequence
from functools import cache

from arrkernel.cpu.code import BITS, Code, Value, constants
from arrkernel.cpu.machine import Machine


def iota(lanes: int, element: str = "i64", step: int = 1) -> Value:
    return constants([lane * step for lane in range(lanes)], element)


def shuffle(code: Code, picks: Iterable[int], first: Value, second: Value | None = None) -> Value:
    """The lanes `picks` of the two vectors laid end to end. A single lane is a scalar."""
    chosen = list(picks)
    if len(chosen) == 1:
        return lane(code, first, chosen[0])
    other = second or f"{first.type} poison"
    instruction = f"shufflevector {first}, {other}, {constants(chosen, 'i32')}"
    return code.pure(first.element, len(chosen), instruction)


def part(code: Code, picks: range, value: Value) -> Value:
    """Those lanes of a value, which may be uniform."""
    return value if value.lanes == 1 else shuffle(code, picks, value)


def lane(code: Code, vector: Value, position: int) -> Value:
    return code.pure(vector.element, 1, f"extractelement {vector}, i32 {position}")


def assemble(code: Code, scalars: Sequence[Value]) -> Value:
    vector = Value("poison", scalars[0].element, len(scalars))
    for position, scalar in enumerate(scalars):
        instruction = f"insertelement {vector}, {scalar}, i32 {position}"
        vector = code.pure(vector.element, vector.lanes, instruction)
    return vector


def reverse(code: Code, vector: Value) -> Value:
    return shuffle(code, reversed(range(vector.lanes)), vector)


def concatenate(code: Code, parts: Sequence[Value]) -> Value:
    """Equal vectors end to end, then repeats of the last up to a power of two of them."""
    parts = list(parts)
    while len(parts) > 1:
        parts += parts[-1:] * (len(parts) % 2)
        pairs = zip(parts[::2], parts[1::2])
        parts = [shuffle(code, range(2 * low.lanes), low, high) for low, high in pairs]
    return parts[0]


def first_lanes(code: Code, count: Value, lanes: int, machine: Machine) -> Value:
    """The mask of the first `count` lanes, for a count from one to all."""
    if count.is_constant:
        return constants([int(each < int(count.name)) for each in range(lanes)], "i1")
    if machine.has_avx512 and 8 <= lanes <= 64:
        bits = code.resize(code.binary("lshr", -1, code.sub(64, count)), f"i{lanes}")
        return code.pure("i1", lanes, f"bitcast {bits} to <{lanes} x i1>")
    return code.compare("slt", iota(lanes, "i32"), code.resize(count, "i32"))


def spread_flag(code: Code, flag: Value, lanes: int, machine: Machine) -> Value:
    """A flag in every lane, where masks are ordinary registers. LLVM would make it narrow lanes,
    and squeeze each mask that it meets into those; so it is disguised as a comparison of words."""
    if flag.lanes == lanes or flag.is_constant:
        return flag
    word = "i64" if 8 * lanes == machine.vector_bytes else "i32"
    disguise = f'call {word} asm "", "=r,0"({code.resize(flag, word, signed=True)}) memory(none)'
    return code.compare("slt", code.broadcast(code.pure(word, 1, disguise), lanes), 0)


def both(code: Code, mask: Value | None, condition: Value) -> Value:
    return code.binary("and", mask, condition) if mask else condition


def bits_of(code: Code, mask: Value) -> Value:
    return code.pure(f"i{mask.lanes}", 1, f"bitcast {mask} to i{mask.lanes}")


def part_of_mask(code: Code, mask: Value, first: int, lanes: int) -> Value:
    """By way of its bits, for a part that will be wanted as bits."""
    bits = code.resize(code.binary("lshr", bits_of(code, mask), first), f"i{lanes}")
    return code.pure("i1", lanes, f"bitcast {bits} to <{lanes} x i1>")


def any_lane(code: Code, mask: Value) -> Value:
    return mask if mask.lanes == 1 else code.compare("ne", bits_of(code, mask), 0)


def count_lanes(code: Code, mask: Value) -> Value:
    return code.intrinsic("ctpop", code.resize(bits_of(code, mask), "i64"))


def compress(
    code: Code, vector: Value, mask: Value, machine: Machine, definitions: list[str]
) -> Value:
    """The masked lanes, moved to the front. They must fit a register at 32 bits or more each, as
    LLVM compresses nothing but whole registers of such lanes reliably."""
    if BITS[vector.element] < 32:
        packed = compress(code, code.resize(vector, "i32"), mask, machine, definitions)
        return code.resize(packed, vector.element)
    lanes = machine.vector_bytes * 8 // BITS[vector.element]
    if vector.lanes < lanes:
        picks = [min(each, vector.lanes) for each in range(lanes)]
        wide = [shuffle(code, picks, v, v._replace(name="zeroinitializer")) for v in (vector, mask)]
        return shuffle(
            code, range(vector.lanes), compress(code, wide[0], wide[1], machine, definitions)
        )
    if machine.vector_bytes != 32:
        name, unused = "llvm.experimental.vector.compress", f"{vector.type} poison"
        return code.call(vector.element, name, vector, mask, unused, lanes=lanes)
    definitions.append(_compression_table(lanes))  # AVX2 has to look the shuffle up.
    row = code.offset(
        Value(f"@packing{lanes}", "ptr"), "i64", code.resize(bits_of(code, mask), "i64")
    )
    order = code.resize(code.load(row, "i8", 8), "i32")
    words = code.pure("i32", 8, f"bitcast {vector} to <8 x i32>")
    moved = code.call("i32", "llvm.x86.avx2.permd", words, order, lanes=8)
    return code.pure(vector.element, lanes, f"bitcast {moved} to {vector.type}")


@cache
def _compression_table(lanes: int) -> str:
    """For each mask, eight bytes that name the 32-bit words to keep."""
    rows = []
    for mask in range(2**lanes):
        kept = bytes(word for word in range(8) if mask >> (word * lanes // 8) & 1)
        rows.append(f"i64 {int.from_bytes(kept, 'little')}")
    return f"@packing{lanes} = private constant [{len(rows)} x i64] [{', '.join(rows)}]"


def regroup(code: Code, parts: Sequence[Value], into_records: bool) -> list[Value]:
    """From records that lie end to end to a vector for each field, or back.

    A perfect shuffle of all the elements doubles each one's position, modulo their number less
    one. So one for each bit of the lane count is a transposition, and every vector that it makes
    draws on just two others.
    """
    lanes, parts = parts[0].lanes, list(parts)
    half = lanes * len(parts) // 2
    if into_records:
        origins = [*range(0, 2 * half, 2), *range(1, 2 * half, 2)]
    else:
        origins = [position // 2 + position % 2 * half for position in range(2 * half)]
    for _ in range(lanes.bit_length() - 1):
        shuffled = []
        for start in range(0, 2 * half, lanes):
            wanted = origins[start : start + lanes]
            low, high = min(wanted) // lanes, max(wanted) // lanes
            picks = [origin % lanes + lanes * (origin // lanes != low) for origin in wanted]
            shuffled.append(shuffle(code, picks, parts[low], parts[high]))
        parts = shuffled
    return parts
