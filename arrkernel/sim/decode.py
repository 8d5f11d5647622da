"""What each PTX instruction becomes: usually one step of the core, sometimes a few."""

import re
from collections.abc import Callable
from functools import cache

from arrkernel.sim import arithmetic, calls
from arrkernel.sim.core.state import (
    LOCAL_REGION,
    SHARED_REGION,
    Arrival,
    Collective,
    Kind,
    Scope,
    Space,
)
from arrkernel.sim.emitter import Emitter
from arrkernel.sim.memory import origin
from arrkernel.sim.program import ALWAYS, ParameterLoad, Register
from arrkernel.sim.ptx import TYPE_SIZES, InvalidPtx, Variable, split_operands

_SPACES = {
    "": Space.GENERIC,
    "global": Space.GLOBAL,
    "const": Space.GLOBAL,
    "shared": Space.SHARED,
    "local": Space.LOCAL,
}
_WINDOWS = {Space.SHARED: origin(SHARED_REGION), Space.LOCAL: origin(LOCAL_REGION)}
_SPACE = r"\.(?P<space>global|const|shared|local|param)(?:::cta|::entry|::func)?"
_QUALIFIERS = {
    "space": "global const shared shared::cta local param param::entry param::func",
    "order": "weak volatile relaxed acquire release acq_rel",
    "scope": "cta gpu sys",
    "cache": "ca cg cs lu cv wb wt",
    "read_only": "nc",
    "eviction": "L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last"
    " L1::no_allocate",
    "prefetch": "L2::64B L2::128B L2::256B",
    "policy": "L2::cache_hint",
    "vector": "v2 v4",
    "operation": "add min max and or xor exch cas inc dec",
    "no_flush": "noftz",
    "kind": " ".join(kind for kind in TYPE_SIZES if kind != "pred"),
}
_QUALIFIER_OF = {word: group for group, words in _QUALIFIERS.items() for word in words.split()}
_Decoder = Callable[..., None]
_DECODERS: list[tuple[str, _Decoder]] = []


def decode(emitter: Emitter) -> None:
    decoder, parts = _decoder_for(emitter.instruction.opcode)
    decoder(emitter, **parts)


@cache
def _decoder_for(opcode: str) -> tuple[_Decoder, dict[str, str]]:
    for pattern, decoder in _DECODERS:
        if match := re.fullmatch(pattern, opcode):
            return decoder, match.groupdict("")
    arithmetic.form(opcode)
    return _compute, {}


def _decodes(pattern: str) -> Callable[[_Decoder], None]:
    return lambda decoder: _DECODERS.append((pattern, decoder))


def _elements(text: str) -> list[str]:
    return split_operands(text[1:-1]) if text.startswith("{") else [text]


def _compute(emitter: Emitter) -> None:
    opcode, texts = emitter.instruction.opcode, emitter.instruction.operands
    if opcode.startswith("setp") and texts and "|" in texts[0]:
        opcode, texts = f"{opcode}.both", [*map(str.strip, texts[0].split("|")), *texts[1:]]
    elif opcode.startswith("mov") and len(texts) == 2 and "{" in texts[0] + texts[1]:
        direction = "unpack" if texts[0].startswith("{") else "pack"
        texts = _elements(texts[0]) + _elements(texts[1])
        opcode = f"{opcode}.{direction}.{len(texts) - 1}" if len(texts) > 2 else opcode
    form, wider = arithmetic.form(opcode), opcode.startswith("cvt")
    results = len(form.outputs) - form.writes_carry
    if len(texts) != (expected := results + len(form.inputs) - form.reads_carry):
        raise InvalidPtx(f"{opcode} takes {expected} operands")
    outputs = [emitter.register(*each, wider) for each in zip(texts[:results], form.outputs)]
    inputs = [emitter.value(*each, wider) for each in zip(texts[results:], form.inputs)]
    if form.reads_carry:
        inputs.append(emitter.assembly.scratch("carry", 0))
    if form.writes_carry:
        outputs.append(emitter.assembly.scratch("carry", 0))
    emitter.compute(opcode, outputs, inputs)


@cache
def _qualifiers(opcode: str) -> dict[str, str]:
    found = dict.fromkeys(_QUALIFIERS, "")
    for word in opcode.split(".")[1:]:
        if word not in _QUALIFIER_OF or found[_QUALIFIER_OF[word]]:
            raise InvalidPtx(f"the instruction {opcode[:60]} is not known")
        found[_QUALIFIER_OF[word]] = word.partition("::")[0]
    if not found["kind"] or bool(found["operation"]) != opcode.startswith(("atom", "red")):
        raise InvalidPtx(f"the instruction {opcode[:60]} is not known")
    return found


def _ordering(qualifiers: dict[str, str]) -> dict[str, int]:
    order = qualifiers["order"]
    strong = order not in ("", "weak") or bool(qualifiers["operation"])
    scope = Scope.BLOCK if qualifiers["scope"] == "cta" else Scope.DEVICE
    return {
        "scope": scope if strong else Scope.NONE,
        "acquires": order in ("acquire", "acq_rel"),
        "releases": order in ("release", "acq_rel"),
        "non_coherent": bool(qualifiers["read_only"]),
        "bypasses_cache": strong or qualifiers["cache"] in ("cg", "cv"),
    }


def _without_policy(emitter: Emitter, count: int) -> list[str]:
    """The operands of an access. One more may be a cache policy, which changes only timing."""
    has_policy = bool(_qualifiers(emitter.instruction.opcode)["policy"])
    return emitter.operands(count + has_policy)[:count]


def _inside_brackets(text: str) -> str:
    if not (text.startswith("[") and text.endswith("]")):
        raise InvalidPtx(f"{text[:60]!r} is no address")
    return text[1:-1]


def _place(emitter: Emitter, text: str, space: str) -> tuple[Register, int, Space]:
    base, offset, own_space = emitter.address(_inside_brackets(text))
    if space == "param":
        return base, offset, own_space or (Space.GLOBAL if emitter.parameters else Space.LOCAL)
    if space and own_space not in (None, _SPACES[space]):
        raise InvalidPtx(f"{text} is not in {space} memory")
    return base, offset, own_space or _SPACES[space]


def _vector(text: str, qualifiers: dict[str, str]) -> list[str]:
    texts = _elements(text)
    count = int(qualifiers["vector"][1:] or 1)
    if len(texts) != count or count * TYPE_SIZES[qualifiers["kind"]] > 16:
        raise InvalidPtx(f"{text[:60]} does not fit this instruction")
    return texts


@_decodes(r"ldu?\..*")
def _load(emitter: Emitter) -> None:
    qualifiers = _qualifiers(emitter.instruction.opcode)
    target, address = _without_policy(emitter, 2)
    kind, texts = qualifiers["kind"], _vector(target, qualifiers)
    size, signed = TYPE_SIZES[kind], kind[0] == "s"
    registers = [emitter.register(text, kind, may_be_wider=True) for text in texts]
    widest = max(register.size for register in registers)
    sink = emitter.assembly.scratch("sink", widest)
    registers = [sink if text == "_" else each for text, each in zip(texts, registers)]
    if any(register.size != widest for register in registers):
        raise InvalidPtx("the registers of a vector must have one size")
    thing, offset = emitter.split_address(_inside_brackets(address))
    if not (isinstance(thing, Variable) and thing in emitter.parameters):
        place = _place(emitter, address, qualifiers["space"])
        emitter.transfer(Kind.LOAD, registers, size, place, signed=signed, **_ordering(qualifiers))
        return
    if not 0 <= offset <= thing.nbytes - size * len(registers):
        raise InvalidPtx(f"{address} is outside the parameter")
    for index, register in enumerate(registers):
        constant, start = emitter.frame.reserve(widest), emitter.parameters[thing] + offset
        load = ParameterLoad(constant, start + index * size, size, signed)
        emitter.assembly.parameter_loads.append(load)
        emitter.compute(f"mov.b{8 * widest}", [register], [constant])


@_decodes(r"st\..*")
def _store(emitter: Emitter) -> None:
    address, source = _without_policy(emitter, 2)
    qualifiers = _qualifiers(emitter.instruction.opcode)
    kind = qualifiers["kind"]
    values = [emitter.value(text, kind, may_be_wider=True) for text in _vector(source, qualifiers)]
    widest = max(value.size for value in values)
    values = [emitter.resized(value, widest) for value in values]
    place = _place(emitter, address, qualifiers["space"])
    emitter.transfer(Kind.STORE, values, TYPE_SIZES[kind], place, **_ordering(qualifiers))


@_decodes(r"(?P<name>atom|red)\..*")
def _atomic(emitter: Emitter, name: str) -> None:
    qualifiers = _qualifiers(emitter.instruction.opcode)
    kind, operation = qualifiers["kind"], qualifiers["operation"]
    texts = _without_policy(emitter, (3 if name == "atom" else 2) + (operation == "cas"))
    base, offset, space = _place(emitter, texts[name == "atom"], qualifiers["space"])
    sources = [_vector(text, qualifiers) for text in texts[1 + (name == "atom") :]]
    results = _vector(texts[0], qualifiers) if name == "atom" else ["_"] * len(sources[0])
    # In global memory, the hardware's float32 addition flushes subnormals.
    flush = ".ftz" if kind == "f32" and space != Space.SHARED else ""
    handler, size = arithmetic.combiner(f"{operation}{flush}.{kind}"), TYPE_SIZES[kind]
    for index, (result, *arguments) in enumerate(zip(results, *sources)):
        old, values = emitter.register(result, kind), [emitter.value(a, kind) for a in arguments]
        place = base, min(offset, 2**62) + index * size, space
        step = emitter.transfer(Kind.ATOMIC, [old], size, place, **_ordering(qualifiers))
        step.operands, step.writes, step.reads = (
            [old, values[0], values[-1]],
            [old],
            [base, *values],
        )
        step.fields.update(handler=handler, mode=operation == "cas")


@_decodes(rf"cvta(?P<inward>\.to)?{_SPACE}\.u64")
def _convert_address(emitter: Emitter, inward: str, space: str) -> None:
    target, source = emitter.operands(2)
    window = _WINDOWS.get(_SPACES.get(space, Space.GLOBAL), 0)
    inputs = [
        emitter.value(source, "u64"),
        emitter.frame.constant(-window if inward else window, 8),
    ]
    emitter.compute("add.u64", [emitter.register(target, "u64")], inputs)


@_decodes(rf"isspacep{_SPACE}")
def _is_in_space(emitter: Emitter, space: str) -> None:
    target, source = emitter.operands(2)
    half = origin(0)
    windows = {"shared": (origin(SHARED_REGION) - half, 2 * half), "const": (0, 0)}
    windows |= {"local": (origin(LOCAL_REGION) - half, 2 * half), "param": (0, 0)}
    start, length = windows.get(space, (origin(LOCAL_REGION) + half, 2**62))
    offset, constant = emitter.frame.register(8), emitter.frame.constant
    emitter.compute("sub.u64", [offset], [emitter.value(source, "u64"), constant(start, 8)])
    emitter.compute(
        "setp.lt.u64", [emitter.register(target, "pred")], [offset, constant(length, 8)]
    )


@_decodes(r"nanosleep\.u32|prefetchu?(?:\.global|\.local)?\.L[12](?:::evict_(?:last|normal))?")
def _hint(emitter: Emitter) -> None:
    """These change only timing."""
    emitter.operands(1)
    emitter.compute("mov.pred", [emitter.assembly.scratch("sink", 0)], [ALWAYS])


@_decodes(r"createpolicy\.fractional(?:\.L2::evict_(?:last|normal|first|unchanged)){1,2}\.b64")
def _cache_policy(emitter: Emitter) -> None:
    policy = emitter.register(emitter.operands(1, 2)[0], "b64")
    emitter.compute("mov.b64", [policy], [emitter.frame.constant(0, 8)])


@_decodes(r"membar\.(?P<scope>cta|gl|sys)")
def _memory_barrier(emitter: Emitter, scope: str) -> None:
    _emit_fence(emitter, "sc", scope)


def _emit_fence(emitter: Emitter, order: str, scope: str) -> None:
    emitter.operands(0)
    reach = Scope.BLOCK if scope == "cta" else Scope.DEVICE
    emitter.step(Kind.FENCE, scope=reach, acquires=order != "release", releases=order != "acquire")


_decodes(r"fence(?:\.(?P<order>sc|acq_rel|acquire|release))?\.(?P<scope>cta|gpu|sys)")(_emit_fence)


def _collective(
    emitter: Emitter, mode: Collective, result_kind: str, inputs: list[Register], **fields: int
) -> None:
    """The first operand is `d` or `d|p`, and the last is the mask of members."""
    texts = emitter.instruction.operands
    result, _, flag = texts[0].partition("|") if result_kind else ("_", "", "")
    outputs = [
        emitter.register(result.strip(), result_kind or "b32"),
        emitter.register(flag.strip() or "_", "pred"),
    ]
    inputs = [*inputs, *[ALWAYS] * (3 - len(inputs)), emitter.value(texts[-1], "b32")]
    emitter.step(Kind.COLLECTIVE, outputs + inputs, outputs, inputs, mode=mode, **fields)


@_decodes(r"bar\.warp\.sync")
def _sync_warp(emitter: Emitter) -> None:
    emitter.operands(1)
    _collective(emitter, Collective.SYNC, "", [])


@_decodes(r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32")
def _shuffle(emitter: Emitter, mode: str) -> None:
    inputs = [emitter.value(text, "b32") for text in emitter.operands(5)[1:4]]
    _collective(emitter, Collective[f"SHUFFLE_{mode.upper()}"], "b32", inputs, size=4)


@_decodes(r"vote\.sync\.(?P<mode>(?:all|any|uni)(?=\.pred)|ballot(?=\.b32))\.(?P<kind>pred|b32)")
def _vote(emitter: Emitter, mode: str, kind: str) -> None:
    source = emitter.value(emitter.operands(3)[1], "pred")
    _collective(emitter, Collective[f"VOTE_{mode.upper()}"], kind, [source])


@_decodes(r"match\.(?P<mode>any|all)\.sync\.(?P<kind>b32|b64)")
def _match(emitter: Emitter, mode: str, kind: str) -> None:
    source = emitter.value(emitter.operands(3)[1], kind)
    _collective(emitter, Collective[f"MATCH_{mode.upper()}"], "b32", [source], size=source.size)


@_decodes(r"redux\.sync\.(?P<operation>(?:add|min|max)\.[su]32|(?:and|or|xor)\.b32)")
def _reduce(emitter: Emitter, operation: str) -> None:
    source, handler = emitter.value(emitter.operands(3)[1], "b32"), arithmetic.combiner(operation)
    _collective(emitter, Collective.REDUCE, "b32", [source], size=4, handler=handler)


@_decodes(r"activemask\.b32")
def _active_mask(emitter: Emitter) -> None:
    result = [emitter.register(emitter.operands(1)[0], "b32")]
    emitter.step(Kind.ACTIVE_MASK, result, result, size=4)


@_decodes(
    r"(?P<name>bar|barrier)(?:\.cta)?\.(?:red\.(?P<vote>popc|and|or)|(?P<plain>sync|arrive))"
    r"(?P<aligned>\.aligned)?(?(vote)\.(?:u32|pred))"
)
def _barrier(emitter: Emitter, name: str, vote: str, plain: str, aligned: str) -> None:
    result, predicate = emitter.register("_", "b32"), ALWAYS
    if vote:
        target, *texts, source = emitter.operands(3, 4)
        result = emitter.register(target, "u32" if vote == "popc" else "pred")
        predicate = emitter.value(source, "pred")
    else:
        texts = emitter.operands(2) if plain == "arrive" else emitter.operands(1, 2)
    inputs = [*(emitter.value(text, "u32") for text in [*texts, "0"][:2]), predicate]
    mode, is_aligned = Arrival[(vote or plain).upper()], name == "bar" or bool(aligned)
    emitter.step(Kind.BARRIER, [result, *inputs], [result], inputs, mode=mode, aligned=is_aligned)


@_decodes(r"bra(?:\.uni)?")
def _branch(emitter: Emitter) -> None:
    emitter.jump(emitter.place_of(emitter.label(emitter.operands(1)[0]).index))


@_decodes(r"brx\.idx(?:\.uni)?")
def _switch(emitter: Emitter) -> None:
    index, table = emitter.operands(2)
    targets = [emitter.place_of(emitter.label(name).index) for name in emitter.label(table).targets]
    calls.jump_by_table(emitter, emitter.value(index, "u32"), dict(enumerate(targets)))


@_decodes(r"(?P<name>ret|exit)(?:\.uni)?")
def _leave(emitter: Emitter, name: str) -> None:
    emitter.operands(0)
    if name == "exit" or emitter.function.is_kernel:
        emitter.step(Kind.EXIT)
    else:
        emitter.jump(emitter.exit)


@_decodes(r"trap|brkpt")
def _trap(emitter: Emitter) -> None:
    emitter.operands(0)
    emitter.step(Kind.HOST).service = "trap"


_decodes(r"call(?:\.uni)?")(calls.call)
