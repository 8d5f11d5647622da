"""The subset of Python that `language` describes, to LLVM IR.

Each variable gets a stack slot and each value is an `i64`; LLVM's optimiser does the rest. Types
matter only to find the offsets of fields and the strides of arrays.
"""

import ast
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from arrkernel.sim.core import language
from arrkernel.sim.core.language import Array, Record, fields, size_of

_BINARY = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "udiv",
    ast.Mod: "urem",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "ashr",
}
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "slt",
    ast.LtE: "sle",
    ast.Gt: "sgt",
    ast.GtE: "sge",
}


class Value(NamedTuple):
    text: str
    type: Any = int


def translate(entries: Sequence[Callable[..., Any]]) -> str:
    """A module that exports `entries` under their own names, and holds all that they call."""
    module = _Module(entries)
    for entry in entries:
        module.symbol(entry, 0)
    return "\n".join([*dict.fromkeys(module.parts), _sized_access()])


def _sized_access() -> str:
    """`peek` and `poke`. Where the size is a constant, the switch folds away."""
    cases = " ".join(f"i64 {n}, label %bytes{n}" for n in (1, 2, 4))
    head = f"%p = inttoptr i64 %address to ptr\nswitch i64 %size, label %bytes8 [{cases}]\n"
    peek = poke = ""
    for n in (1, 2, 4, 8):
        narrow = f"i{8 * n}"
        widen, shorten = ("bitcast", "bitcast") if n == 8 else ("zext", "trunc")
        peek += f"bytes{n}:\n%v{n} = load {narrow}, ptr %p, align 1\n"
        peek += f"%w{n} = {widen} {narrow} %v{n} to i64\nret i64 %w{n}\n"
        poke += f"bytes{n}:\n%v{n} = {shorten} i64 %value to {narrow}\n"
        poke += f"store {narrow} %v{n}, ptr %p, align 1\nret i64 0\n"
    return (
        f"define internal i64 @peek(i64 %address, i64 %size) alwaysinline {{\n{head}{peek}}}\n"
        "define internal i64 @poke(i64 %address, i64 %size, i64 %value) alwaysinline"
        f" {{\n{head}{poke}}}\n"
    )


class _Module:
    def __init__(self, entries: Sequence[Callable[..., Any]]) -> None:
        self.entries = entries
        self.parts: list[str] = []
        self.symbols: dict[Any, str] = {language.peek: "@peek", language.poke: "@poke"}

    def symbol(self, function: Any, arity: int) -> str:
        if function in self.symbols:
            return self.symbols[function]
        exported = function in self.entries
        name = f"@{function.__name__}" + ("" if exported else f".{len(self.symbols)}")
        self.symbols[function] = name
        if hasattr(function, "llvm_body"):
            parameters = ", ".join(f"i64 %{letter}" for letter in "abcd"[:arity])
            head = f"define internal i64 {name}({parameters}) alwaysinline"
            self.parts += [f"{head} {{\n{function.llvm_body}\nret i64 %r\n}}"]
            self.parts += [function.llvm_declaration]
        else:
            self.parts.append(_Function(self, function).text(name, exported))
        return name


class _Function:
    def __init__(self, module: _Module, function: Any) -> None:
        self.module = module
        self.function = function
        self.lines: list[str] = []
        self.variables: dict[str, Any] = {}
        self.loops: list[tuple[str, str]] = []
        self.count = 0

    def text(self, name: str, exported: bool) -> str:
        (definition,) = ast.parse(inspect.getsource(self.function)).body
        assert isinstance(definition, ast.FunctionDef)
        hints = typing.get_type_hints(self.function)
        names = [argument.arg for argument in definition.args.args]
        for each in names:
            self.assign(each, Value(f"%{each}.in", hints[each]))
        self.run(definition.body)
        parameters = ", ".join(f"i64 %{each}.in" for each in names)
        attributes = getattr(self.function, "llvm_attributes", "")
        linkage = "" if exported else "internal"
        head = f"define {linkage} i64 {name}({parameters}) nounwind {attributes} {{"
        slots = [f"%{each}.slot = alloca i64" for each in self.variables]
        return "\n".join([head, *slots, *self.lines, "ret i64 0", "}"])

    def fresh(self) -> str:
        self.count += 1
        return f"t{self.count}"

    def emit(self, instruction: str, kind: Any = int) -> Value:
        name = f"%{self.fresh()}"
        self.lines.append(f"{name} = {instruction}")
        return Value(name, kind)

    def jump(self, target: str, then_start: str) -> None:
        self.lines += [f"br label %{target}", f"{then_start}:"]

    def assign(self, name: str, value: Value) -> None:
        self.variables[name] = value.type
        self.lines.append(f"store i64 {value.text}, ptr %{name}.slot")

    def read(self, name: str) -> Value:
        return self.emit(f"load i64, ptr %{name}.slot", self.variables[name])

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, result in zip(targets, [self.value(each) for each in values]):
                    self.store(target, result)
            case ast.Assign(targets, value):
                result = self.value(value)
                for target in targets:
                    self.store(target, result)
            case ast.AugAssign(target, operator, value):
                self.store(target, self.value(ast.BinOp(target, operator, value)))
            case ast.Return(returned):
                text = self.value(returned).text if returned else "0"
                self.lines += [f"ret i64 {text}", f"{self.fresh()}:"]
            case ast.If(test, body, otherwise):
                self.choose(test, lambda: self.run(body), lambda: self.run(otherwise))
            case ast.While(test, body, []):
                self.loop(test, lambda: self.run(body))
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), bounds), body, []):
                self.count_up(name, bounds, body)
            case ast.For(ast.Name(name), ast.Call(ast.Name("lanes_of"), [mask]), body, []):
                self.each_lane(name, mask, body)
            case ast.Continue():
                self.jump(self.loops[-1][0], self.fresh())
            case ast.Break():
                self.jump(self.loops[-1][1], self.fresh())
            case _:
                raise SyntaxError(f"not in the core's subset: {ast.unparse(node)}")

    def choose(self, test: ast.expr, then: Callable[[], Any], other: Callable[[], Any]) -> None:
        yes, no, end = self.fresh(), self.fresh(), self.fresh()
        self.branch(test, yes, no)
        self.lines.append(f"{yes}:")
        then()
        self.jump(end, no)
        other()
        self.jump(end, end)

    def loop(self, test: ast.expr, body: Callable[[], None]) -> None:
        head, inside, end = self.fresh(), self.fresh(), self.fresh()
        self.jump(head, head)
        self.branch(test, inside, end)
        self.lines.append(f"{inside}:")
        self.loops.append((head, end))
        body()
        self.loops.pop()
        self.jump(head, end)

    def count_up(self, name: str, bounds: list[ast.expr], body: list[ast.stmt]) -> None:
        counter, limit = self.fresh(), self.fresh()
        self.assign(counter, self.value(bounds[0]) if len(bounds) == 2 else Value("0"))
        self.assign(limit, self.value(bounds[-1]))

        def trip() -> None:
            index = self.read(counter)
            self.assign(name, index)
            self.assign(counter, self.emit(f"add nsw i64 {index.text}, 1"))
            self.run(body)

        self.loop(ast.Compare(ast.Name(counter), [ast.Lt()], [ast.Name(limit)]), trip)

    def each_lane(self, name: str, mask: ast.expr, body: list[ast.stmt]) -> None:
        left = self.fresh()
        self.assign(left, self.value(mask))

        def trip() -> None:
            bits = self.read(left).text
            self.assign(name, self.emit(f"call i64 @llvm.cttz.i64(i64 {bits}, i1 true)"))
            below = self.emit(f"sub i64 {bits}, 1").text
            self.assign(left, self.emit(f"and i64 {bits}, {below}"))
            self.run(body)

        self.loop(ast.Name(left), trip)

    def branch(self, test: ast.expr, yes: str, no: str) -> None:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                self.branch(operand, no, yes)
            case ast.BoolOp(operator, [*others, last]):
                for operand in others:
                    onward = self.fresh()
                    exits = (onward, no) if isinstance(operator, ast.And) else (yes, onward)
                    self.branch(operand, *exits)
                    self.lines.append(f"{onward}:")
                self.branch(last, yes, no)
            case _:
                bit = self.emit(f"icmp ne i64 {self.value(test).text}, 0")
                self.lines.append(f"br i1 {bit.text}, label %{yes}, label %{no}")

    def place(self, node: ast.expr) -> tuple[str, language.Field]:
        """The address of a field or of an element, and what lies there."""
        if isinstance(node, ast.Attribute):
            base = self.value(node.value)
            field = fields(base.type)[node.attr]
            return self.emit(f"add i64 {base.text}, {field.offset}").text, field
        assert isinstance(node, ast.Subscript)
        base = self.value(node.value)
        (element,) = typing.get_args(base.type)
        offset = self.emit(f"mul i64 {self.value(node.slice).text}, {size_of(element)}")
        address = self.emit(f"add i64 {base.text}, {offset.text}").text
        return address, language.Field(0, size_of(element), element, element is not int)

    def store(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self.assign(target.id, value)
        else:
            address, field = self.place(target)
            self.emit(f"call i64 @poke(i64 {address}, i64 {field.nbytes}, i64 {value.text})")

    def constant(self, node: ast.expr) -> Any:
        return eval(ast.unparse(node), self.function.__globals__)

    def is_global(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute):
            return self.is_global(node.value)
        return isinstance(node, ast.Name) and node.id not in self.variables

    def value(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Constant) or self.is_global(node):
            return Value(str(int(self.constant(node))))
        match node:
            case ast.Name(name):
                return self.read(name)
            case ast.Attribute(pointer, "address"):
                return Value(self.value(pointer).text)
            case ast.Attribute() | ast.Subscript():
                address, field = self.place(node)
                if field.embedded:
                    return Value(address, field.type)
                return self.emit(f"call i64 @peek(i64 {address}, i64 {field.nbytes})", field.type)
            case ast.BinOp(left, operator, right):
                a, b = self.value(left), self.value(right)
                return self.emit(f"{_BINARY[type(operator)]} i64 {a.text}, {b.text}")
            case ast.UnaryOp(ast.USub(), operand):
                return self.emit(f"sub i64 0, {self.value(operand).text}")
            case ast.UnaryOp(ast.Invert(), operand):
                return self.emit(f"xor i64 -1, {self.value(operand).text}")
            case ast.UnaryOp(ast.Not()) | ast.BoolOp():
                return self.value(ast.IfExp(node, ast.Constant(1), ast.Constant(0)))
            case ast.Compare(left, comparisons, operands):
                return self.compare(left, comparisons, operands)
            case ast.IfExp(test, then, otherwise):
                result = self.fresh()
                self.choose(
                    test,
                    lambda: self.assign(result, self.value(then)),
                    lambda: self.assign(result, self.value(otherwise)),
                )
                return self.read(result)
            case ast.Call(callee, arguments, []):
                return self.call(self.constant(callee), arguments)
        raise SyntaxError(f"not in the core's subset: {ast.unparse(node)}")

    def compare(self, left: ast.expr, tests: list[ast.cmpop], others: list[ast.expr]) -> Value:
        operands = [self.value(each).text for each in [left, *others]]
        result = "true"
        for test, a, b in zip(tests, operands, operands[1:]):
            bit = self.emit(f"icmp {_COMPARISONS[type(test)]} i64 {a}, {b}").text
            result = self.emit(f"and i1 {result}, {bit}").text
        return self.emit(f"zext i1 {result} to i64")

    def call(self, callee: Any, nodes: list[ast.expr]) -> Value:
        if callee is size_of:
            return Value(str(size_of(self.constant(nodes[0]))))
        arguments = [self.value(each).text for each in nodes]
        if typing.get_origin(callee) is Array or (
            inspect.isclass(callee) and issubclass(callee, Record | int)
        ):
            return Value(arguments[0], callee)
        listed = ", ".join(f"i64 {each}" for each in arguments)
        if callee in (min, max):
            return self.emit(f"call i64 @llvm.s{callee.__name__}.i64({listed})")
        symbol = self.module.symbol(callee, len(arguments))
        return self.emit(f"call i64 {symbol}({listed})", typing.get_type_hints(callee)["return"])
