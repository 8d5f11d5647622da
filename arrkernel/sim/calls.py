"""The calling convention.

A function's frame in local memory starts with its results and parameters. The caller copies the
arguments to where the callee's frame will be, and the results back. Each function has registers of
its own, so only a recursive one must save any.
"""

from arrkernel.sim.core.state import Kind, Space
from arrkernel.sim.emitter import Emitter, lay_out
from arrkernel.sim.program import ALWAYS, Register
from arrkernel.sim.ptx import Function, InvalidPtx, Label, Variable, split_operands

SERVICES = {"vprintf": (1, 2), "__assertfail": (0, 5), "malloc": (1, 1), "free": (0, 1)}
"""Functions of the driver that Python provides, and their numbers of results and parameters."""
_COPY_LIMIT = 32 * 1024


def call(emitter: Emitter) -> None:
    texts = emitter.operands(2, 1, 3, 4)
    result_text, texts = (texts[0], texts[1:]) if texts[0].startswith("(") else ("()", texts)
    if not texts:
        raise InvalidPtx("a call names no function")
    results = _parameters(emitter, result_text)
    arguments = _parameters(emitter, texts[1] if texts[1:] and texts[1][:1] == "(" else "()")
    callee = emitter.find(texts[0])
    after = Label()
    if emitter.guard != ALWAYS:
        emitter.negated = not emitter.negated
        emitter.jump(after)
        emitter.unguard()
    if isinstance(callee, Function) and not callee.is_defined:
        if SERVICES.get(callee.name) != (len(results), len(arguments)):
            raise InvalidPtx(f"the function {callee.name} is not defined")
        addresses = [emitter.value(each.name, "u64") for each in [*results, *arguments]]
        emitter.step(Kind.HOST, addresses, [], addresses).service = callee.name
    else:
        _call_code(emitter, texts[0], results, arguments)
    emitter.code.append(after)


def _parameters(emitter: Emitter, text: str) -> list[Variable]:
    variables = []
    for name in split_operands(text[1:-1]):
        found = emitter.find(name)
        if not isinstance(found, Variable) or found not in emitter.locals:
            raise InvalidPtx(f"the argument {name} is not in the .param space")
        variables.append(found)
    if sum(variable.nbytes for variable in variables) > _COPY_LIMIT:
        raise InvalidPtx(f"a call passes more than {_COPY_LIMIT} bytes")
    return variables


def _call_code(
    emitter: Emitter, name: str, results: list[Variable], arguments: list[Variable]
) -> None:
    assembly, back = emitter.assembly, Label()
    stack, inner = assembly.scratch("stack", 8), assembly.scratch("inner frame", 8)
    offsets, _ = lay_out([*results, *arguments], 16)
    emitter.compute("add.u64", [inner], [emitter.stack, emitter.frame_size])
    for variable in arguments:
        own = emitter.stack, emitter.locals[variable]
        _copy(emitter, own, (inner, offsets[variable]), variable.nbytes)
    emitter.compute("mov.u64", [stack], [inner])
    emitter.compute("mov.u64", [assembly.scratch("link", 8)], [emitter.frame.constant(back, 8)])
    callee = emitter.find(name)
    if isinstance(callee, Function):
        emitter.jump(_entry(emitter, callee))
    else:
        module = assembly.module
        table = {module.address_of(each): _entry(emitter, each) for each in module.pointed_to()}
        jump_by_table(emitter, emitter.register(name, "u64"), table)
    emitter.code.append(back)
    emitter.compute("mov.u64", [inner], [stack])
    emitter.compute("sub.u64", [stack], [inner, emitter.frame_size])
    for variable in results:
        own = emitter.stack, emitter.locals[variable]
        _copy(emitter, (inner, offsets[variable]), own, variable.nbytes)


def _entry(emitter: Emitter, callee: Function) -> Label:
    if callee.is_kernel:
        raise InvalidPtx(f"{callee.name} is a kernel, and cannot be called")
    emitter.callees.setdefault(callee, emitter.instruction.lines)
    return emitter.assembly.entries.setdefault(callee, Label())


def _copy(
    emitter: Emitter, source: tuple[Register, int], target: tuple[Register, int], nbytes: int
) -> None:
    word = [emitter.assembly.scratch("copy", 8)]
    for offset in range(0, nbytes, 8):
        emitter.transfer(Kind.LOAD, word, 8, (source[0], source[1] + offset, Space.LOCAL))
        emitter.transfer(Kind.STORE, word, 8, (target[0], target[1] + offset, Space.LOCAL))


def jump_by_table(emitter: Emitter, key: Register, table: dict[int, Label]) -> None:
    """Each lane goes to the label for its key. For any other key it goes to zero, a fault."""
    constant = emitter.frame.constant
    target, found = emitter.assembly.scratch("target", 8), emitter.assembly.scratch("found", 0)
    emitter.compute("mov.u64", [target], [constant(0, 8)])
    for value, label in table.items():
        emitter.compute(f"setp.eq.b{8 * key.size}", [found], [key, constant(value, key.size)])
        emitter.compute("selp.b64", [target], [constant(label, 8), target, found])
    emitter.step(Kind.BRANCH_INDIRECT, [target], [], [target])


def wrap(emitter: Emitter, is_recursive: bool) -> None:
    """Put a prologue and an epilogue round a function's body."""
    body, emitter.code = emitter.code, [emitter.assembly.entries[emitter.function]]
    emitter.unguard()
    link, back = emitter.assembly.scratch("link", 8), emitter.frame.register(8)
    registers = [back, *emitter.registers.values()] if is_recursive else []
    saved = {register: emitter.local_bytes + 8 * n for n, register in enumerate(registers)}
    emitter.local_bytes += 16 * -(-len(saved) // 2)
    number, constant = emitter.assembly.scratch("copy", 4), emitter.frame.constant
    for register, offset in saved.items():
        if not register.size:
            emitter.compute("selp.b32", [number], [constant(1, 4), constant(0, 4), register])
        value = register if register.size else number
        emitter.transfer(Kind.STORE, [value], value.size, (emitter.stack, offset, Space.LOCAL))
    emitter.compute("mov.u64", [back], [link])
    emitter.code += [*body, emitter.exit]
    emitter.compute("mov.u64", [link], [back])
    for register, offset in saved.items():
        value = register if register.size else number
        emitter.transfer(Kind.LOAD, [value], value.size, (emitter.stack, offset, Space.LOCAL))
        if not register.size:
            emitter.compute("setp.ne.b32", [register], [number, constant(0, 4)])
    emitter.step(Kind.BRANCH_INDIRECT, [link], [], [link])
