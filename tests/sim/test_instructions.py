"""Single instructions, against references in exact arithmetic."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from arrkernel.sim import Simulator

DTYPES = {"f16": "f2", "bf16": "u2", "f32": "f4", "f64": "f8"} | {
    f"{letter}{bits}": f"{'i' if letter == 's' else 'u'}{bits // 8}"
    for letter in "bsu"
    for bits in (8, 16, 32, 64)
}


def execute(code, result, *inputs):
    """Run `code` on registers %a, %b, ... (each given as a type and values), and return %r."""
    simulator, count = Simulator(), len(inputs[0][1])
    arrays = [np.zeros(count, DTYPES[result])] + [np.array(v, DTYPES[k]) for k, v in inputs]
    names = "rabcd"[: len(arrays)]
    lines = [".reg .b64 %i, %at; .reg .b32 %t, %u; .reg .pred %p, %q;", "mov.u32 %t, %ctaid.x;"]
    lines += ["mad.lo.u32 %t, %t, 32, %tid.x;", f"setp.ge.u32 %p, %t, {count};", "@%p ret;"]
    for name, array in reversed(list(zip(names, arrays))):
        bits = 8 * array.itemsize
        lines += [f".reg .b{bits} %{name};", f"ld.param.u64 %at, [k_{name}];"]
        lines += [f"mad.wide.u32 %at, %t, {array.itemsize}, %at;"]
        lines += [f"ld.global.b{bits} %{name}, [%at];"]
    lines += [f"{code};", f"st.global.b{bits} [%at], %r;"]
    header = ", ".join(f".param .u64 k_{name}" for name in names)
    kernel = simulator.load_ptx("\n".join([f".entry k({header}) {{", *lines, "}"]), "k")
    allocations = [simulator.allocate(array.nbytes) for array in arrays]
    for allocation, array in zip(allocations, arrays):
        simulator.upload(allocation.address, array)
    kernel.launch((-(-count // 32), 1, 1), (32, 1, 1), 0, [each.address for each in allocations])
    simulator.download(allocations[0].address, arrays[0])
    return arrays[0]


def wrap(value, kind):
    bits = int(kind[1:])
    return (
        (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1) if kind[0] == "s" else value % 2**bits
    )


def edges(kind):
    if kind == "count":
        return [0, 1, 5, 15, 16, 31, 32, 33, 63, 64, 200]
    top = 2 ** (int(kind[1:]) - 1)
    return [wrap(v, kind) for v in (0, 1, -1, 7, -7, top, top - 1, 0x123456789ABCDEF7, 0xFEDCBA98)]


def check_integers(opcode, result, kinds, reference):
    rows = list(itertools.product(*map(edges, kinds)))
    inputs = [("u32" if kind == "count" else kind, v) for kind, v in zip(kinds, zip(*rows))]
    operands = ", ".join(f"%{name}" for name in "rabcd"[: len(kinds) + 1])
    got = execute(opcode if "%" in opcode else f"{opcode} {operands}", result, *inputs)
    assert got.tolist() == [wrap(reference(*row), result) for row in rows], opcode


def quotient(a, b):
    return math.trunc(Fraction(a, b)) if b else -1


@pytest.mark.parametrize("kind", ["s16", "u16", "s32", "u32", "s64", "u64"])
def test_integer_arithmetic(kind):
    bits = int(kind[1:])
    binary = {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: a * b >> bits,
        "div": quotient,
        "rem": lambda a, b: a - b * quotient(a, b) if b else -1,
        "min": min,
        "max": max,
    }
    for name, reference in binary.items():
        check_integers(f"{name}.{kind}", kind, [kind] * 2, reference)
    check_integers(f"mad.hi.{kind}", kind, [kind] * 3, lambda a, b, c: (a * b >> bits) + c)
    check_integers(f"sad.{kind}", kind, [kind] * 3, lambda a, b, c: abs(a - b) + c)
    check_integers(f"shr.{kind}", kind, [kind, "count"], operator.rshift)
    check_integers(f"shl.b{bits}", kind, [kind, "count"], operator.lshift)
    if bits < 64:
        check_integers(f"mul.wide.{kind}", f"{kind[0]}{2 * bits}", [kind] * 2, operator.mul)
    for test in ("lt", "ge", "ne"):
        code = f"set.{test}.u32.{kind}"
        check_integers(code, "s32", [kind] * 2, lambda a, b, t=test: -getattr(operator, t)(a, b))


def field(a, start, length, bits, signed):
    if not length:
        return 0
    value = a >> start & 2**length - 1
    return value - 2**length * (signed and a >> min(start + length - 1, bits - 1) & 1)


def permuted(a, b, selectors):
    picks = [selectors >> 4 * n & 15 for n in range(4)]
    chosen = [((b << 32 | a) >> 8 * (pick & 7) & 255, pick) for pick in picks]
    return sum((255 * (v >> 7) if pick & 8 else v) << 8 * n for n, (v, pick) in enumerate(chosen))


def insert(f, a, start, length):
    place = 2**length - 1 << start
    return a & ~place | f << start & place


def signed_bytes(a):
    return np.array([a], "i4").view("i1").tolist()


BIT_CASES = [
    ("popc.b64", "u32", ["u64"], int.bit_count),
    ("clz.b32", "u32", ["u32"], lambda a: 32 - a.bit_length()),
    ("clz.b64", "u32", ["u64"], lambda a: 64 - a.bit_length()),
    ("brev.b32", "u32", ["u32"], lambda a: int(f"{a:032b}"[::-1], 2)),
    ("bfind.s32", "u32", ["s32"], lambda a: max(a, ~a).bit_length() - 1),
    ("bfind.shiftamt.u64", "u32", ["u64"], lambda a: 64 - a.bit_length() if a else -1),
    ("bfe.u32", "u32", ["u32", "count", "count"], lambda *a: field(*a, 32, False)),
    ("bfe.s64", "s64", ["s64", "count", "count"], lambda *a: field(*a, 64, True)),
    ("bfi.b32", "u32", ["u32", "u32", "count", "count"], insert),
    ("prmt.b32", "u32", ["u32"] * 3, permuted),
    (
        "shf.l.wrap.b32",
        "u32",
        ["u32", "u32", "count"],
        lambda a, b, n: (b << 32 | a) << n % 32 >> 32,
    ),
    (
        "shf.r.clamp.b32",
        "u32",
        ["u32", "u32", "count"],
        lambda a, b, n: (b << 32 | a) >> min(n, 32),
    ),
    ("lop3.b32 %r, %a, %b, %c, 0xCA", "u32", ["u32"] * 3, lambda a, b, c: a & b | ~a & c),
    ("mul24.lo.s32", "s32", ["s32"] * 2, lambda a, b: wrap(a, "s24") * wrap(b, "s24")),
    ("add.sat.s32", "s32", ["s32"] * 2, lambda a, b: max(-(2**31), min(a + b, 2**31 - 1))),
    ("min.s32.relu", "s32", ["s32"] * 2, lambda a, b: max(0, min(a, b))),
    (
        "max.s16x2",
        "s32",
        ["s32"] * 2,
        lambda a, b: max(a >> 16, b >> 16) << 16 | max(wrap(a, "s16"), wrap(b, "s16")) % 2**16,
    ),
    (
        "vabsdiff4.s32.s32.s32.add",
        "s32",
        ["s32"] * 3,
        lambda a, b, c: c + sum(abs(x - y) for x, y in zip(signed_bytes(a), signed_bytes(b))),
    ),
    ("abs.s64", "s64", ["s64"], abs),
    ("bmsk.clamp.b32", "u32", ["count"] * 2, lambda start, n: 2**n - 1 << start),
    ("szext.wrap.s32", "s32", ["s32", "count"], lambda a, n: field(a, 0, n % 32, 32, True)),
    ("slct.u32.s32", "u32", ["u32", "u32", "s32"], lambda a, b, c: a if c >= 0 else b),
    (
        "dp4a.s32.s32",
        "s32",
        ["s32"] * 3,
        lambda a, b, c: c + sum(map(operator.mul, signed_bytes(a), signed_bytes(b))),
    ),
    (
        "fns.b32 %r, %a, 3, 2",
        "u32",
        ["u32"],
        lambda a: [*(n for n in range(3, 32) if a >> n & 1), -1, -1][1],
    ),
    ("add.cc.u32 %t, %a, %b; addc.u32 %r, 0, 0", "u32", ["u32"] * 2, lambda a, b: a + b >> 32),
    ("sub.cc.u64 %i, %a, %b; subc.u64 %r, 0, 0", "u64", ["u64"] * 2, lambda a, b: -(a < b)),
    (
        "mad.lo.cc.u32 %t, %a, %b, %c; madc.hi.u32 %u, %a, %b, 0; mov.b64 %r, {%t, %u}",
        "u64",
        ["u32"] * 3,
        lambda a, b, c: a * b + c,
    ),
    ("mov.b64 {_, %r}, %a", "u32", ["u64"], lambda a: a >> 32),
    ("cvt.s32.s8 %r, %a", "s32", ["u32"], lambda a: wrap(a, "s8")),
    (
        "setp.gt.s32 %p, %a, 0; setp.lt.and.s32 %p|%q, %a, %b, !%p; selp.u32 %r, 1, 0, %q",
        "u32",
        ["s32"] * 2,
        lambda a, b: int(b <= a <= 0),
    ),
]


@pytest.mark.parametrize("case", BIT_CASES, ids=lambda case: case[0].split()[0])
def test_bits_and_carries(case):
    check_integers(*case)


@pytest.mark.parametrize("source", ["s8", "u16", "s32", "u32", "s64", "u64"])
def test_integer_conversions(source):
    for target in ["u8", "s16", "s32", "u32", "s64", "u64"]:
        low, high = np.iinfo(DTYPES[target]).min, np.iinfo(DTYPES[target]).max
        check_integers(f"cvt.{target}.{source}", target, [source], int)
        clamp = lambda a, low=low, high=high: max(low, min(a, high))
        check_integers(f"cvt.sat.{target}.{source}", target, [source], clamp)


def rounded(exact, dtype, mode):
    """The float that a directed rounding makes of a fraction."""
    near = dtype(float(exact))
    error = Fraction(float(near)) - exact
    direction = {"rm": -1, "rp": 1, "rz": -1 if exact > 0 else 1}[mode]
    return np.nextafter(near, dtype(direction * np.inf)) if error * direction < 0 else near


@pytest.mark.parametrize("mode", ["rz", "rm", "rp"])
@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_directed_rounding(kind, mode):
    dtype, generator = np.dtype(DTYPES[kind]).type, np.random.default_rng(0)
    a, b, c = generator.normal(size=(3, 64)).astype(dtype)
    rows = [[Fraction(float(value)) for value in row] for row in zip(a, b, c)]
    for code, reference in {
        "add.{} %r, %a, %b": lambda a, b, c: a + b,
        "div.{} %r, %a, %b": lambda a, b, c: a / b,
        "fma.{} %r, %a, %b, %c": lambda a, b, c: a * b + c,
    }.items():
        got = execute(code.format(f"{mode}.{kind}"), kind, (kind, a), (kind, b), (kind, c))
        assert got.tolist() == [rounded(reference(*row), dtype, mode) for row in rows], code
    for source in ("u32", "s64", "u64"):
        got = execute(f"cvt.{mode}.{kind}.{source} %r, %a", kind, (source, edges(source)))
        assert got.tolist() == [rounded(Fraction(v), dtype, mode) for v in edges(source)]
        assert not np.signbit(got[0])
    halves = execute(f"cvt.{mode}.f16.{kind} %r, %a", "f16", (kind, a))
    assert halves.tolist() == [rounded(row[0], np.float16, mode) for row in rows]


@pytest.mark.parametrize("source", ["f32", "f64"])
def test_floats_to_integers_clamp(source):
    values = np.array([0.5, 1.5, -2.5, 255.9, 3e9, -3e9, 1e19, 1e30, -np.inf], DTYPES[source])
    modes = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}
    for (mode, integral), target in zip(modes.items(), ["s32", "u32", "s64", "u64"]):
        limits = np.iinfo(DTYPES[target])
        got = execute(f"cvt.{mode}.{target}.{source} %r, %a", target, (source, [*values, np.nan]))
        want = [max(limits.min, min(integral(max(-1e38, float(v))), limits.max)) for v in values]
        nan = 0 if source == "f32" and limits.bits == 32 else wrap(2 ** (limits.bits - 1), target)
        assert got.tolist() == [*want, nan]


def test_half_precision():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(execute("cvt.f32.f16 %r, %a", "f32", ("f16", every)), every)
    with np.errstate(all="ignore"):
        ties = every[:-1].astype("f8") / 2 + every[1:].astype("f8") / 2
        values = np.concatenate([ties, ties * (1 + 2**-40), [65520, 65519.9, 1e300, -1e-300]])
        got = execute("cvt.rn.f16.f64 %r, %a", "f16", ("f64", values))
        np.testing.assert_array_equal(got, values.astype("f2"))
        other = np.roll(every, 1000)
        pairs = execute(
            "mul.f16x2 %r, %a, %b", "u32", ("u32", every.view("u4")), ("u32", other.view("u4"))
        )
        np.testing.assert_array_equal(pairs.view("f2"), every * other)
    brain = execute(
        "cvt.rn.bf16.f32 %r, %a", "bf16", ("f32", [1, 1 + 2**-8, 1 + 3 * 2**-8, -np.inf])
    )
    assert brain.tolist() == [0x3F80, 0x3F80, 0x3F82, 0xFF80]


def test_special_values():
    nan, tiny = np.nan, 1e-40
    a, b = ("f32", [nan, 1, nan, -0.0, tiny]), ("f32", [2, nan, nan, 0.0, 0])

    def bits(code):
        return execute(code, "f32", a, b).view("u4").tolist()

    assert bits("min.f32 %r, %a, %b") == [0x40000000, 0x3F800000, 0x7FFFFFFF, 0x80000000, 0]
    assert bits("max.NaN.f32 %r, %a, %b")[:4] == [0x7FFFFFFF] * 3 + [0]
    assert bits("add.f32 %r, %a, %b")[4] == np.float32(tiny).view("u4")
    assert bits("add.ftz.f32 %r, %a, %b")[4] == 0
    assert bits("cvt.sat.f32.f32 %r, %b")[:2] == [0x3F800000, 0]
    assert execute("set.leu.u32.f32 %r, %a, %b", "s32", a, b).tolist() == [-1, -1, -1, -1, 0]
    assert execute("set.ne.u32.f32 %r, %a, %b", "s32", a, b).tolist() == [0, 0, 0, 0, -1]
