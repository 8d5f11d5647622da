"""PTX text to declarations and instructions. What the instructions mean is left to `decode`."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from arrkernel.cuda.nvrtc import FILE_NAME
from arrkernel.errors import CompileError

TYPE_SIZES = {
    **{f"{kind}{bits}": bits // 8 for kind in "bus" for bits in (8, 16, 32, 64)},
    **{"f16": 2, "bf16": 2, "f16x2": 4, "bf16x2": 4, "tf32": 4, "f32": 4, "f64": 8},
    "pred": 0,
}
NAME = r"[A-Za-z_$%][\w$]*"

_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_STATEMENT = re.compile(
    r"\s*+(?:"
    r"\.loc\s(?P<location>[^\n]*)"
    rf"|(?P<label>{NAME})\s*+:(?!:)"
    rf"|(?P<instruction>(?:@(?P<not>!?)(?P<guard>{NAME})\s+)?(?P<opcode>[a-z][\w.:]*+)"
    r"(?P<operands>[^;]*+);)"
    r"|(?P<brace>[{}])"
    r"|\.address_size\s+(?P<address_size>\d+)"
    r'|(?P<ignored>\.(?:version|target|file)\s[^\n]*|\.pragma\s+"[^"\n]*"\s*;'
    r"|\.section\s[^{]*+\{[^}]*+\})"
    r"|(?P<function>(?:\.(?:visible|extern|weak)\s+)?\.(?:entry|func)\b[^{;]*+;?)"
    r"|(?P<declaration>\.[^;]*+);"
    r"|(?P<end>\Z))",
    re.ASCII,
)
_OPERAND = re.compile(r"\s*+(\{[^{}]*\}|\[[^\[\]]*\]|\([^()]*\)|[^,\s][^,]*+)\s*+(?:,|\Z)")
_FUNCTION = re.compile(
    rf"(?:\.\w+\s+)?\.(entry|func)\s*+(?:\(([^()]*)\))?\s*+({NAME})\s*+(?:\(([^()]*)\))?([^()]*)"
)
_DECLARATION = re.compile(
    r"(?:\.(?P<linkage>visible|extern|weak|common)\s+)?"
    r"\.(?P<space>reg|param|local|shared|global|const)\s+(?:\.attribute\(\.managed\)\s+)?"
    r"(?:\.align\s+(?P<align>\d{1,6})\s+)?\.(?P<type>\w+)\s+"
    r"(?:\.ptr\s*(?:\.global\s*)?(?:\.align\s+\d+\s+)?)?(?P<names>[^=]++)(?:=(?P<initial>.*))?",
    re.DOTALL,
)
_DECLARED = re.compile(rf"({NAME})\s*(?:<(\d{{1,9}})>|((?:\[\d{{0,12}}\])*))")
_LOCATION = re.compile(
    r"\s*(\d{1,9})\s+(\d{1,9})\s+(\d+)(?:.*inlined_at\s+(\d+)\s+(\d+)\s+(\d+))?\s*", re.ASCII
)


class InvalidPtx(Exception):
    """Something is wrong with the statement at hand. Whoever knows its line adds that."""


def ptx_error(reason: object, line: int) -> CompileError:
    return CompileError(f"the simulator cannot run this PTX (line {line}): {reason}")


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    space: str
    type: str
    align: int
    nbytes: int
    is_extern: bool = False
    initial: tuple[str, ...] = ()
    ptx_line: int = 0


@dataclass(eq=False)
class Label:
    """A place in the code. `index` counts its function's instructions, and `pc` the program's."""

    index: int = 0
    pc: int = 0
    targets: tuple[str, ...] = ()


@dataclass(eq=False)
class Names:
    """What one pair of braces declares. `%r<9>` is kept as a range."""

    parent: "Names | None" = None
    declared: dict[str, "Variable | Label | Function"] = field(default_factory=dict)
    ranges: dict[str, tuple[int, str]] = field(default_factory=dict)

    def find(self, name: str) -> "Variable | Label | Function | None":
        names: Names | None = self
        while names:
            if found := names.declared.get(name):
                return found
            prefix = name.rstrip("0123456789")
            count, kind = names.ranges.get(prefix, (0, ""))
            if len(prefix) < len(name) < len(prefix) + 10 and int(name[len(prefix) :]) < count:
                size = TYPE_SIZES[kind]
                return names.declared.setdefault(name, Variable(name, "reg", kind, size, size))
            names = names.parent
        return None


class Instruction(NamedTuple):
    opcode: str
    operands: list[str]
    guard: str | None
    negated: bool
    names: Names
    lines: tuple[int, ...]  # Its CUDA line, then those that it was inlined into.
    ptx_line: int


@dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    results: list[Variable]
    parameters: list[Variable]
    bounds: dict[str, tuple[int, ...]]
    is_defined: bool = False
    variables: list[Variable] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)


@dataclass
class Module:
    names: Names = field(default_factory=Names)
    functions: dict[str, Function] = field(default_factory=dict)
    variables: list[Variable] = field(default_factory=list)


def parse(text: str) -> Module:
    return _Reader(text).read()


def split_operands(text: str) -> list[str]:
    if "{" not in text and "(" not in text:
        return [each.strip() for each in text.split(",")] if text.strip() else []
    operands, position = [], 0
    while match := _OPERAND.match(text, position):
        operands.append(match[1].strip())
        position = match.end()
    if text[position:].strip():
        raise InvalidPtx(f"cannot read the operands {text.strip()[:60]!r}")
    return operands


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
        main_file = re.search(rf'\.file\s+(\d+)\s+"[^"\n]*{re.escape(FILE_NAME)}"', self.text)
        self.main_file = main_file[1] if main_file else "1"
        self.module = Module()
        self.names = self.module.names
        self.function: Function | None = None
        self.outermost: Names | None = None
        self.label: Label | None = None
        self.lines: tuple[int, ...] = ()
        self.inlined: dict[tuple[str, ...], tuple[int, ...]] = {}
        self.line = 1

    def read(self) -> Module:
        position = counted = 0
        try:
            while match := _STATEMENT.match(self.text, position):
                kind, position = match.lastgroup or "", match.end()
                self.line += self.text.count("\n", counted, match.start(kind))
                counted = match.start(kind)
                if kind == "end":
                    if self.function:
                        raise InvalidPtx(f"the text ends inside {self.function.name}")
                    return self.module
                if kind == "instruction":
                    self.read_instruction(match)
                elif kind != "ignored":
                    getattr(self, f"read_{kind}")(match[kind])
            rest = self.text[position:].lstrip()
            self.line += self.text.count("\n", counted, len(self.text) - len(rest))
            raise InvalidPtx(f"cannot read {rest[:60].splitlines()[:1]}")
        except InvalidPtx as error:
            raise ptx_error(error, self.line) from None

    def body(self) -> Function:
        if self.function is None or self.outermost is None:
            raise InvalidPtx("code stands outside a function")
        return self.function

    def read_instruction(self, match: re.Match[str]) -> None:
        opcode, operands = match["opcode"], split_operands(match["operands"])
        guard, negated = match["guard"], bool(match["not"])
        instruction = Instruction(
            opcode, operands, guard, negated, self.names, self.lines, self.line
        )
        self.body().instructions.append(instruction)

    def read_address_size(self, bits: str) -> None:
        if bits != "64":
            raise InvalidPtx("addresses must have 64 bits")

    def read_location(self, text: str) -> None:
        match = _LOCATION.fullmatch(text)
        if not match:
            raise InvalidPtx("a malformed .loc")
        file, line, column, *caller = match.groups()
        own = (int(line),) if file == self.main_file and int(line) else ()
        lines = own + self.inlined.get(tuple(caller), ())[:16]
        self.inlined[file, line, column] = lines
        if int(line):
            self.lines = lines or self.lines

    def read_label(self, name: str) -> None:
        self.label = Label(len(self.body().instructions))
        self.declare(name, self.label)

    def declare(self, name: str, thing: Variable | Label) -> None:
        if name in self.names.declared:
            raise InvalidPtx(f"{name} is declared twice")
        self.names.declared[name] = thing

    def read_brace(self, brace: str) -> None:
        if self.function is None or (brace == "}" and self.outermost is None):
            raise InvalidPtx(f"a stray {brace}")
        if brace == "}":
            closed, self.names = self.names, self.names.parent or self.names
            if closed is self.outermost:
                self.function = self.outermost = None
            return
        self.names = Names(self.names)
        if self.outermost is None:
            self.outermost = self.names
            for variable in [*self.function.results, *self.function.parameters]:
                self.declare(variable.name, variable)

    def read_function(self, text: str) -> None:
        match = _FUNCTION.fullmatch(text)
        if not match or self.function:
            raise InvalidPtx("cannot read this function's header")
        kind, results, name, parameters, directives = match.groups()
        bounds = {
            directive: tuple(int(number) for number in re.findall(r"\d{1,9}", numbers))
            for directive, numbers in re.findall(r"\.(\w+)([\s\d,]*)", directives)
        }
        if unknown := bounds.keys() - {"maxntid", "reqntid", "minnctapersm", "maxnreg", "noreturn"}:
            raise InvalidPtx(f"the directive .{unknown.pop()} is not known")
        function = Function(
            name, kind == "entry", self.parameters(results), self.parameters(parameters), bounds
        )
        earlier = self.names.declared.get(name)
        if earlier and (not isinstance(earlier, Function) or earlier.is_defined):
            raise InvalidPtx(f"{name} is declared twice")
        self.names.declared[name] = self.module.functions[name] = function
        if not text.endswith(";"):
            function.is_defined = True
            self.function, self.lines = function, ()

    def parameters(self, text: str | None) -> list[Variable]:
        found = [
            variable
            for each in (text.split(",") if text and text.strip() else [])
            for variable in self.variables(each.strip())
        ]
        if any(variable.space != "param" for variable in found):
            raise InvalidPtx("parameters must be in the .param space")
        return found

    def read_declaration(self, text: str) -> None:
        if text.startswith(".callprototype"):
            return
        if text.startswith(".branchtargets") and self.label:
            self.label.targets = tuple(split_operands(text.removeprefix(".branchtargets")))
            return
        for variable in self.variables(text):
            self.declare(variable.name, variable)
            if variable.space in ("shared", "global", "const"):
                self.module.variables.append(variable)
            elif variable.space == "reg":
                self.body()
            else:
                self.body().variables.append(variable)

    def variables(self, text: str) -> list[Variable]:
        match = _DECLARATION.fullmatch(text)
        if not match or match["type"] not in TYPE_SIZES:
            raise InvalidPtx(f"cannot read the declaration {text[:60]!r}")
        space, kind, size = match["space"], match["type"], TYPE_SIZES[match["type"]]
        initial = tuple(re.sub(r"[{}]", " ", match["initial"] or "").replace(",", " ").split())
        align = int(match["align"] or max(size, 1))
        if align.bit_count() != 1 or (kind == "pred" and space != "reg"):
            raise InvalidPtx(f"the declaration {text[:60]!r} is not valid")
        found = []
        for each in match["names"].split(","):
            declared = _DECLARED.fullmatch(each.strip())
            if not declared or (declared[3] if space == "reg" else declared[2]):
                raise InvalidPtx(f"cannot read the declaration of {each.strip()[:60]!r}")
            name, count, dimensions = declared.groups()
            if count:
                self.names.ranges[name] = (int(count), kind)
                continue
            nbytes = size
            for length in re.findall(r"\[(\d*)\]", dimensions):
                nbytes *= int(length) if length else len(initial)
            is_extern = match["linkage"] == "extern"
            found.append(Variable(name, space, kind, align, nbytes, is_extern, initial, self.line))
        return found
