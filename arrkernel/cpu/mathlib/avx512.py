"""AVX-512's instructions for taking floats apart, scaling them, and tables in registers.

They handle zeros, subnormals, infinities and NaNs, which spares the callers their branches. Each
works on any number of lanes, so that a result never depends on the lane count.
"""

from collections.abc import Callable

from arrkernel.cpu.mathlib.vectors import Vector, literal


def scale(x: Vector, exponent: Vector) -> Vector:
    """x * 2**floor(exponent)."""
    return _masked("scalef", [x, exponent])


def exponent(x: Vector) -> Vector:
    """floor(log2(|x|))."""
    return _masked("getexp", [x])


def mantissa(x: Vector) -> Vector:
    """x over a power of two, in [0.75, 1.5). NaN if x is negative; ±1 for a zero or +inf."""
    return _masked("getmant", [x], "i32 11")


def look_up(name: str, index: Vector) -> Vector:
    """The entries of a table of 16 that the low four bits of the float `index` choose."""
    body, element = index.body, index.element
    entries = [literal(element, entry) for entry in index.constants(name)]
    if body.lanes == 1:
        table = f"@{body.symbol}.{name}"
        body.definitions.append(
            f"{table} = private constant [16 x {element}] [{', '.join(entries)}]"
        )
        slot = body.assign(f"getelementptr {element}, ptr {table}, {index.as_bits() & 15}")
        return body.emit(element, f"load {element}, ptr {slot}")

    lanes = 512 // index.width
    register = f"<{lanes} x {element}>"
    low, high = (f"{register} <{', '.join(part)}>" for part in (entries[:lanes], entries[lanes:]))

    def permute(indices: str) -> str:
        if element == "float":
            return f"call {register} @llvm.x86.avx512.permvar.sf.512({low}, {indices})"
        return f"call {register} @llvm.x86.avx512.vpermi2var.pd.512({low}, {indices}, {high})"

    return _by_register(element, lanes, [index.as_bits()], permute)


def _masked(name: str, operands: list[Vector], *immediates: str) -> Vector:
    x = operands[0]
    size = next((size for size in (128, 256) if x.body.lanes * x.width <= size), 512)
    lanes = size // x.width
    register = f"<{lanes} x {x.element}>"
    function = f"@llvm.x86.avx512.mask.{name}.p{'s' if x.width == 32 else 'd'}.{size}"
    every_lane = [f"{register} zeroinitializer", f"i{max(lanes, 8)} -1"]
    usual_rounding = ["i32 4"] if size == 512 else []

    def instruction(*registers: str) -> str:
        arguments = ", ".join([*registers, *immediates, *every_lane, *usual_rounding])
        return f"call {register} {function}({arguments})"

    return _by_register(x.element, lanes, operands, instruction)


def _by_register(
    element: str, lanes: int, operands: list[Vector], instruction: Callable[..., str]
) -> Vector:
    """Applies an instruction of `lanes` lanes, padding or splitting the operands to fit."""
    body = operands[0].body
    if body.lanes == lanes:
        return body.emit(element, instruction(*map(str, operands)))

    def shuffle(first: str, second: str, chosen: list[int]) -> str:
        indices = ", ".join(f"i32 {lane}" for lane in chosen)
        return body.assign(f"shufflevector {first}, {second}, <{len(chosen)} x i32> <{indices}>")

    def part(operand: Vector, start: int) -> str:
        register = f"<{lanes} x {operand.element}>"
        if body.lanes == 1:
            name = body.assign(f"insertelement {register} zeroinitializer, {operand}, i32 0")
        else:
            # Padded with zeros: LLVM 22 miscompiles a permute whose indices repeat the last lane.
            chosen = [min(start + lane, body.lanes) for lane in range(lanes)]
            name = shuffle(str(operand), f"{operand.type} zeroinitializer", chosen)
        return f"{register} {name}"

    vector, result = body.type(element), "poison"
    for start in range(0, body.lanes, lanes):
        name = body.assign(instruction(*(part(operand, start) for operand in operands)))
        register = f"<{lanes} x {element}> {name}"
        if body.lanes == 1:
            return body.emit(element, f"extractelement {register}, i32 0")
        repeated = shuffle(register, register, [lane % lanes for lane in range(body.lanes)])
        chosen = [lane + body.lanes * (lane >= start) for lane in range(body.lanes)]
        result = shuffle(f"{vector} {result}", f"{vector} {repeated}", chosen)
    return Vector(body, element, result)
