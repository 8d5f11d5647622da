"""Calls of the C library, lane by lane, for the arguments that a fast path does not cover."""

from arrkernel.cpu.mathlib.vectors import Vector, rarely


def patch(hard: Vector, fast: Vector, function: str, *arguments: Vector) -> Vector:
    """`fast`, with the `hard` lanes replaced by libm's results. The call is out of line."""
    return rarely(hard, fast, lambda: call(hard, fast, function, *arguments))


def every_lane(function: str, *arguments: Vector) -> Vector:
    all_lanes = Vector(arguments[0].body, "i1", "").like(1)
    return call(all_lanes, arguments[0], function, *arguments)


def call(hard: Vector, fast: Vector, function: str, *arguments: Vector) -> Vector:
    body, scalar, vector = fast.body, fast.element, fast.type
    function += "f" if scalar == "float" else ""
    body.definitions.append(f"declare {scalar} @{function}({', '.join([scalar] * len(arguments))})")
    operands = ", ".join(map(str, arguments))
    if body.lanes == 1:
        return body.emit(scalar, f"call {scalar} @{function}({operands})")

    names = "xy"[: len(arguments)]
    bits = f"i{body.lanes}"
    resize = "zext" if body.lanes < 64 else "bitcast" if body.lanes == 64 else "trunc"
    symbol = f"@{body.symbol}.{function}"
    parameters = ", ".join(f"{vector} %{name}" for name in names)
    spills = "".join(
        f"""
  %{name}.lanes = alloca {vector}
  store {vector} %{name}, ptr %{name}.lanes"""
        for name in [*names, "result"]
    )
    loads = "".join(
        f"""
  %{name}.slot = getelementptr {scalar}, ptr %{name}.lanes, i64 %lane
  %{name}.value = load {scalar}, ptr %{name}.slot"""
        for name in names
    )
    body.definitions.append(f"""
define internal {vector} {symbol}({bits} %hard, {vector} %result, {parameters}) noinline nounwind {{
entry:{spills}
  br label %next
next:
  %left = phi {bits} [%hard, %entry], [%rest, %next]
  %lowest = call {bits} @llvm.cttz.{bits}({bits} %left, i1 true)
  %lane = {resize} {bits} %lowest to i64{loads}
  %value = call {scalar} @{function}({", ".join(f"{scalar} %{name}.value" for name in names)})
  %slot = getelementptr {scalar}, ptr %result.lanes, i64 %lane
  store {scalar} %value, ptr %slot
  %below = sub {bits} %left, 1
  %rest = and {bits} %left, %below
  %finished = icmp eq {bits} %rest, 0
  br i1 %finished, label %done, label %next
done:
  %patched = load {vector}, ptr %result.lanes
  ret {vector} %patched
}}""")
    packed = body.assign(f"bitcast {hard} to {bits}")
    return body.emit(scalar, f"call {vector} {symbol}({bits} {packed}, {fast}, {operands})")
