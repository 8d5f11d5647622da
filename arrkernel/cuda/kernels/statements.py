"""Statements as one thread runs them: plain C, in which sweeps are loops.

A thread whose check fails sets `stopped` and leaves the work in hand by its `escape` statement, one
level at a time, so that it still comes to every barrier and publishes every tile.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest

import numpy as np

from arrkernel.cuda.kernels import atomics
from arrkernel.cuda.kernels.groups import THREAD, VECTOR_BYTES, Group
from arrkernel.cuda.kernels.kernel import Kernel
from arrkernel.cuda.kernels.scalars import PRIMARY, UNARY, Code, Combiner, c_type
from arrkernel.cuda.kernels.sizes import ceiling, power_of_two_above
from arrkernel.cuda.kernels.surveys import (
    Remembered,
    combinations,
    is_float32_sum,
    is_unrolled,
    running_time,
)
from arrkernel.errors import CompileError
from arrkernel.ir import (
    FLOAT64,
    Accumulate,
    Alloc,
    Array,
    Atom,
    Binder,
    Block,
    Check,
    Const,
    Fold,
    If,
    Load,
    Loop,
    Op,
    Operator,
    Scan,
    Stmt,
    Store,
    Sweep,
    Value,
    Var,
    View,
    product,
)

_TOTAL_NAMES: dict[str | None, str] = {
    "add": "sum",
    "mul": "product",
    "min": "least",
    "max": "greatest",
    "and": "all",
    "or": "any",
}
_LONGEST_INLINED = 56
_MOST_PRIVATE_BYTES = 1024
_MOST_SPECULATIVE_BYTES = 2**28  # Of a block's scratch, for arrays that may be far smaller.
_INSTRUCTIONS_BETWEEN_POLLS = 2**20
_LONGEST_FLOAT32_SUM = 4096


class ThreadCode:
    group: Group = THREAD

    def __init__(self, kernel: Kernel, escape: str) -> None:
        self.kernel, self.out, self.code = kernel, kernel.out, kernel.scalars
        self.escape = escape
        self.declares_arrays_first = False  # For arrays that outlive the C scope of their Alloc.
        self._totals: dict[Scan | Fold, tuple[Combiner, str]] = {}

    def block(self, statements: Sequence[Stmt], keep: Iterable[Value] = ()) -> None:
        """`keep` has each later use of what the statements bind."""
        inlined = _inlinable(statements, keep)
        outer_span = self.out.span
        for s in statements:
            self.out.span = s.span or outer_span
            if isinstance(s, Op):
                code = self.code.op(s)
                is_alias = (
                    s.op == "cast"
                    and code.text == self.code(s.args[0]).text
                    and code.level == PRIMARY
                )
                if is_alias or (s.result in inlined and len(code.text) <= _LONGEST_INLINED):
                    self.code.codes[s.result] = code
                else:
                    self.define(s.result, code)
            else:
                self.statement(s)
        self.out.span = outer_span

    def statement(self, s: Stmt) -> None:
        match s:
            case Load():
                self.load(s)
            case Store():
                self.store(s)
            case Accumulate():
                self.accumulate(s)
            case Check():
                failure = self.kernel.failure(s)
                condition = self.code(s.condition).within(PRIMARY)
                self.out.statement(f"if (!{condition}) {{ {failure} {self.escape}; }}")
            case Alloc():
                self.kernel.depths[s.array] = len(self.kernel.parallel)
                self.allocate(s.array)
            case View():
                offset = self.code(s.offset).within(UNARY)
                self.point(s.array, f"{self.kernel.pointer(s.base)} + {offset}")
            case Scan():
                combiner, total = self._totals[s]
                self.combine_into(total, combiner, s.values)
                self.bind_total(s, combiner, total)
            case Sweep():
                self.sweep(s)
            case Loop():
                self.loop(s)
            case If():
                self.branch(s)
            case Remembered():
                self.remember(s)

    # Variables

    def define(self, var: Var, code: object, hint: str = "t") -> None:
        name = self.out.name(var.name or hint)
        self.out.statement(f"const {self.code.type_of(var)} {name} = {code};")
        self.code.bind(var, name)

    def spell(self, value: Value) -> str:
        return self.kernel.pointer(value) if isinstance(value, Array) else self.code(value).text

    def type_of(self, binder: Binder) -> str:
        if isinstance(binder, Var):
            return self.code.type_of(binder)
        return f"{c_type(binder.dtype)}*"

    def rebind(self, binder: Binder, name: str) -> None:
        if isinstance(binder, Var):
            self.code.bind(binder, name)
        else:
            self.kernel.pointers[binder] = name

    def point(self, array: Array, address: str) -> None:
        name, ctype = self.out.name(array.name or "temporary"), self.type_of(array)
        self.out.line(f"{ctype} const {name} = {address};")
        self.rebind(array, name)

    def declare(self, binders: Sequence[Binder], initial: Sequence[Value] = ()) -> list[str]:
        """Variables that `assign` can change. The caller binds them."""
        names = [self.out.name(binder.name or "state") for binder in binders]
        for binder, name, value in zip_longest(binders, names, initial):
            assert binder is not None
            given = "{}" if value is None else self.spell(value)
            self.out.statement(f"{self.type_of(binder)} {name} = {given};")
        return names

    def assign(self, names: Sequence[str], values: Sequence[Value]) -> None:
        """All at once: a value may mention any of the names."""
        changes = {n: text for n, v in zip(names, values) if (text := self.spell(v)) != n}
        earlier: set[str] = set()
        for name, text in changes.items():
            if not earlier.isdisjoint(re.findall(r"\w+", text)):
                changes[name] = self.out.name(f"next_{name}")
                self.out.line(f"const auto {changes[name]} = {text};")
            earlier.add(name)
        for name, text in changes.items():
            self.out.line(f"{name} = {text};")

    # Memory

    def load(self, s: Load) -> None:
        if s not in self.kernel.registers:
            self.define(
                s.result,
                self.kernel.element(s.array, s.indices),
                f"{self.kernel.name_of(s.array)}_at",
            )
            return
        name, index, may_change = self.kernel.registers[s]
        self.code.codes[s.result] = Code(f"{name}[{self.code(index)}]")
        if may_change:
            self.define(s.result, self.code(s.result), f"{self.kernel.name_of(s.array)}_at")

    def store(self, s: Store, condition: str = "") -> None:
        if s in self.kernel.registers:
            name, index, _ = self.kernel.registers[s]
            target = f"{name}[{self.code(index)}]"
        else:
            target = self.kernel.element(s.array, s.indices)
            if s.contested:  # All that is left of those is threads that store the same value.
                target = f"(volatile {c_type(s.array.dtype)}&){target}"
        self.out.statement(f"{condition}{target} = {self.code(s.value)};")

    def accumulate(self, s: Accumulate) -> None:
        if s in self.kernel.runs:
            self.kernel.runs[s]()
        else:
            offsets = [self.code(array.offset(s.indices)) for array in s.arrays]
            combiner = self.combiner(s.operator)
            atomics.update(
                self.kernel, s, combiner, offsets, combiner.pack([*map(self.code, s.values)])
            )

    def allocate(self, array: Array) -> None:
        kernel = self.kernel
        holders = kernel.storage.holders[array]
        step = VECTOR_BYTES // array.dtype.itemsize
        size, address = self.reserve(array, step, len(holders) + 1)
        if holders:
            held = ", ".join(map(kernel.pointer, holders))
            address = f"spare_buffer({address}, {kernel.host(size, 'pitch')}, {held})"
        if address.isidentifier() and self.group == THREAD:
            self.rebind(array, address)
        else:
            self.point(array, address)

    def reserve(self, array: Array, step: int, copies: int) -> tuple[Atom, str]:
        """The padded size of an array, and the address of `copies` buffers of that size."""
        count = self.kernel.sizes.capacity(array.size, _MOST_PRIVATE_BYTES // array.dtype.itemsize)
        if count is None:
            return self.spill(array, step, copies)
        is_first = self.declares_arrays_first or array in self.kernel.storage.origins.passed_on
        name = self.out.name(array.name or "temporary", everywhere=is_first)
        declaration = f"{c_type(array.dtype)} {name}[{max(count, 1) * copies}];"
        (self.out.top.append if is_first else self.out.statement)(declaration)
        return Const(max(count, 1)), name

    def spill(self, array: Array, step: int, copies: int) -> tuple[Atom, str]:
        sizes = self.kernel.sizes
        bound = sizes.bound(array.size)
        nbytes = sizes.value(bound) * array.dtype.itemsize * self.kernel.threads // self.group.size
        if nbytes > _MOST_SPECULATIVE_BYTES and not sizes.is_host(array.size):
            reason = "the size of an array that is made inside a parallel loop has no known bound"
            raise CompileError(reason, self.out.span)
        bound = sizes.compute("max", bound, 1)
        size = (
            Const(ceiling(bound.value, step))
            if isinstance(bound, Const)
            else sizes.chunks(bound, step)
        )
        return size * step, self.kernel.spill(array, self.group, size * step * copies)

    # Operators

    def combiner(self, operator: Operator, result: Var | None = None) -> Combiner:
        """Define an operator here, if it needs that. A primitive's `result` may be narrow."""
        dtypes = [var.dtype for var in operator.left]
        neutral = [self.code(atom) for atom in operator.neutral]
        if operator.primitive:
            is_count = operator.primitive == "add" and result and self.code.is_narrow(result)
            is_count = is_count and result in self.kernel.sizes.counters
            dtype = np.dtype(np.int32) if is_count else dtypes[0]
            function = f"{operator.primitive.capitalize()}()"
            return Combiner(operator, function, c_type(dtype), dtype.itemsize, neutral[0].text)
        ctype, nbytes = c_type(dtypes[0]), dtypes[0].itemsize
        if len(dtypes) > 1:  # Fields of whole words cost no packing on their way to a shuffle.
            fields = [dtype if dtype.itemsize >= 4 else np.dtype(np.int32) for dtype in dtypes]
            members = " ".join(f"{c_type(dtype)} v{k};" for k, dtype in enumerate(fields))
            structs = self.kernel.structs
            if members not in structs:
                structs[members] = (
                    f"struct {self.out.name('Tuple', everywhere=True)} {{ {members} }};"
                )
            ctype, nbytes = structs[members].split()[1], sum(dtype.itemsize for dtype in fields)
        name = self.out.name("combine")
        combiner = Combiner(operator, name, ctype, nbytes, "")
        left, right = self.out.name("a"), self.out.name("b")
        with self.out.scope(
            f"const auto {name} = [&]({ctype} {left}, {ctype} {right}) -> {ctype}", "};"
        ):
            self.bind_fields(operator.left, combiner, left)
            self.bind_fields(operator.right, combiner, right)
            ThreadCode(self.kernel, f"return {left}").block(
                operator.body.body, operator.body.results
            )
            self.out.line(f"return {self.packed(combiner, operator.body.results)};")
        self.out.release(left, right)
        return Combiner(operator, name, ctype, nbytes, self.packed(combiner, operator.neutral))

    def packed(self, combiner: Combiner, values: Sequence[Value]) -> str:
        return combiner.pack([self.spell(value) for value in values])

    def bind_fields(self, variables: Sequence[Var], combiner: Combiner, value: str) -> None:
        for var, code in zip(variables, combiner.unpack(value)):
            is_widened = len(variables) > 1 and var.dtype.itemsize < 4
            self.code.codes[var] = code.cast(c_type(var.dtype)) if is_widened else code

    def bind_total(self, part: Scan | Fold, combiner: Combiner, value: str) -> None:
        self.bind_fields(part.results, combiner, value)
        if combiner.nbytes > part.results[0].dtype.itemsize and part.operator.primitive:
            self.code.codes[part.results[0]] = Code(value).cast("float")

    def combine_into(self, total: str, combiner: Combiner, values: Sequence[Atom]) -> None:
        primitive, dtype = combiner.operator.primitive, values[0].dtype
        if primitive is None:
            text = f"{combiner.function}({total}, {self.packed(combiner, values)})"
        elif combiner.nbytes != dtype.itemsize:
            text = f"{total} + {self.code(values[0]).within(UNARY)}"
        else:
            operands = [Code(total), self.code(values[0]).widened()]
            fused = primitive == "add" and self.code.fused(values[0], operands[0])
            text = (fused or self.code.apply(primitive, dtype, operands)).text
        self.out.statement(f"{total} = {text};")

    def start_total(self, part: Scan | Fold, combiner: Combiner) -> str:
        hint = part.results[0].name or _TOTAL_NAMES.get(part.operator.primitive, "total")
        name = self.out.name(hint)
        self.out.line(f"{combiner.ctype} {name} = {combiner.neutral};")
        return name

    # Control flow

    @contextmanager
    def breakable(self) -> Iterator[None]:
        """Around a C loop, which a stopping thread leaves by `break`."""
        outer, self.escape, stops = self.escape, "break", self.kernel.stops
        yield
        self.escape = outer
        self.after_stops(stops)

    def after_stops(self, stops: int) -> None:
        if self.kernel.stops > stops:
            self.out.line(f"if (stopped) {self.escape};")

    def sweep(self, s: Sweep) -> None:
        stops = self.kernel.stops
        points = product(s.extents)
        for part in combinations(s):
            combiner = self.combiner(part.operator, part.results[0])
            if is_float32_sum(part) and self.kernel.sizes.estimate(points) > _LONGEST_FLOAT32_SUM:
                combiner = Combiner(part.operator, "", "double", FLOAT64.itemsize, combiner.neutral)
            self._totals[part] = combiner, self.start_total(part, combiner)
        pragma = "unroll" if is_unrolled(s) else ""
        with ExitStack() as loops:
            loops.enter_context(self.kernel.within(s, is_parallel=False))
            for index, extent in zip(s.indices, s.extents):
                name = self.out.index_name(index.name)
                ctype, end = self.code.type_of(index), self.code(extent).text
                loops.enter_context(self.breakable())
                loops.enter_context(self.out.loop(ctype, name, "0", end, pragma=pragma))
                self.code.bind(index, name)
            self.block(s.body.body, [value for fold in s.folds for value in fold.values])
            for fold in s.folds:
                combiner, total = self._totals[fold]
                self.combine_into(total, combiner, fold.values)
        for fold in s.folds:
            self.bind_total(fold, *self._totals[fold])
        if any(not part.operator.primitive for part in combinations(s)):
            self.after_stops(stops)

    def loop(self, s: Loop) -> None:
        names = self.declare(s.carried, s.initial)
        for carried, name in zip(s.carried, names):
            self.rebind(carried, name)
        trip = self.out.name(s.index.name or "trip")
        self.code.bind(s.index, trip)
        tests = [f"{trip} < {self.code(s.trips)}"] if s.trips is not None else []
        tests += [self.code(s.condition).text] if s.condition is not None else []
        opening = f"for ({self.code.type_of(s.index)} {trip} = 0; {' && '.join(tests)}; {trip}++)"
        with self.breakable(), self.out.scope(opening), self.trip(s):
            self._poll(s, trip)
            self.block(s.body.body, s.body.results)
            self.assign(names, s.body.results)
        self.out.release(trip)
        for result, carried in zip(s.results, s.carried):
            if isinstance(result, Var) and isinstance(carried, Var):
                self.code.codes[result] = self.code(carried)
            else:
                self.rebind(result, self.spell(carried))

    @contextmanager
    def trip(self, s: Loop) -> Iterator[None]:
        with self.kernel.facts.scope():
            if s.trips is not None:
                self.kernel.facts.assume_within(s.index, s.trips)
            yield

    def _poll(self, s: Loop, trip: str) -> None:
        sizes = self.kernel.sizes
        each = running_time(s.body, sizes) // self.group.size + 32
        period = power_of_two_above(_INSTRUCTIONS_BETWEEN_POLLS // each)
        if s.trips is None or sizes.value(sizes.magnitude(s.trips)) > 16 * period:
            test = f"{trip} % {period} == {period - 1} && {self.anyone(self.kernel.interrupt())}"
            self.out.line(f"if ({test}) {{ {self.kernel.failure(None)} break; }}")

    def anyone(self, flag: str) -> str:
        return flag

    def branch(self, s: If) -> None:
        names = self.declare(s.results)
        self.arms(s, names)
        for result, name in zip(s.results, names):
            self.rebind(result, name)

    def arms(self, s: If, names: Sequence[str]) -> None:
        self.arm(f"if ({self.code(s.condition)})", s.then, names)
        if s.otherwise.body or names:
            self.arm("else", s.otherwise, names)

    def arm(self, opening: str, block: Block, names: Sequence[str]) -> None:
        with self.out.scope(opening):
            self.block(block.body, block.results)
            self.assign(names, block.results)

    def remember(self, s: Remembered) -> None:
        names = [self.out.name(var.name, everywhere=True) for var in s.results]
        for result, previous, name, value in zip(s.results, s.previous, names, s.initial):
            self.out.top.append(f"{self.code.type_of(result)} {name} = {self.code(value)};")
            self.code.bind(result, name)
            self.code.codes[previous] = self.code(result)
        self.arm(f"if ({self.code(s.position)} >= {names[-1]})", s.body, names)


def _inlinable(statements: Sequence[Stmt], keep: Iterable[Value]) -> set[Var]:
    """The nameless results that are used once, as a whole operand, and from the same line."""
    operands: list[tuple[object, Stmt | None]] = [(value, None) for value in keep]
    others: set[object] = set()
    for s in statements:
        whole: Sequence[Atom] = ()
        if isinstance(s, Op):
            whole = s.args
        elif isinstance(s, Check | If):
            whole = [s.condition]
            others.update(*(block.free for block in s.blocks))
        elif isinstance(s, Store):
            whole = [s.value]
            others.update(var for at in s.indices for var in at.variables)
        operands += [(atom, s) for atom in whole]
        others.update(s.free.difference(whole))
    others.update(
        v
        for atom, _ in operands
        if isinstance(atom, Atom) and atom not in atom.variables
        for v in atom.variables
    )
    counts, users = Counter(atom for atom, _ in operands), dict(operands)
    return {
        s.result
        for s in statements
        if isinstance(s, Op) and not s.result.name and s.result not in others
        if counts[s.result] == 1 and ((user := users[s.result]) is None or user.span == s.span)
    }
