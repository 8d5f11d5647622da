"""The new value that an atomic leaves in memory. A warp's `redux` combines in the same way."""

from arrkernel.sim.arithmetic.floats import elementwise, flush
from arrkernel.sim.arithmetic.vectors import Code, Rules, Vector, element_of
from arrkernel.sim.ptx import TYPE_SIZES

RULES = Rules()


class ScalarCode(Code):
    """A function of the old value and two operands, each in the low bits of an `i64`."""

    lanes = 1

    def read_one(self, kind: str) -> Vector:
        value = self.emit(f"bitcast i64 %in{len(self.inputs)} to <1 x i64>", "i64")
        self.inputs.append(kind)
        value = value.resize(8 * TYPE_SIZES[kind]).cast("bitcast", element_of(kind))
        return value.as_signed(kind[0] == "s")

    def write(self, kind: str, value: Vector) -> None:
        result = self.emit(f"bitcast {value.to_bits().resize(64)} to i64")
        self.lines.append(f"ret i64 {result.name}")

    def text(self) -> str:
        head = "define i64 @handler(i64 %in0, i64 %in1, i64 %in2) nounwind {"
        return "\n".join([head, *self.lines, "}"])


@RULES("add min max", r"\.(?P<kind>[su](?:32|64))")
def _integer(code: Code, name: str, kind: str) -> None:
    old, a = code.read(kind, kind)
    code.write(kind, {"add": old + a, "min": old.minimum(a), "max": old.maximum(a)}[name])


@RULES("and or xor exch", r"\.(?P<kind>b32|b64)")
def _bits(code: Code, name: str, kind: str) -> None:
    old, a = code.read(kind, kind)
    code.write(kind, {"and": old & a, "or": old | a, "xor": old ^ a, "exch": a}[name])


@RULES("cas", r"\.(?P<kind>b16|b32|b64)")
def _compare_and_swap(code: Code, name: str, kind: str) -> None:
    old, expected, new = code.read(kind, kind, kind)
    code.write(kind, old.where(old.equals(expected), new))


@RULES("inc dec", r"\.u32")
def _count(code: Code, name: str) -> None:
    old, limit = code.read("u32", "u32")
    if name == "inc":
        code.write("u32", (old + 1).where(old >= limit, 0))
    else:
        code.write("u32", (old - 1).where(old.equals(0) | (old > limit), limit))


@RULES("add", r"(?P<ftz>\.ftz)?\.(?P<kind>f32|f64|b?f16(?:x2)?)")
def _add_floats(code: Code, name: str, ftz: str, kind: str) -> None:
    def add(old: Vector, a: Vector) -> Vector:
        return flush(flush(old) + flush(a)) if ftz else old + a

    code.write(kind, elementwise(kind, code.read(kind, kind), add))
