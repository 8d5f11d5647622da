"""A program as one Python builtin: it unpacks the arguments, runs, and builds the results.

The builtin's constants are the function that raises for a status, and then each result's dtype.
"""

from typing import Any

from arrkernel import ir
from arrkernel.cpu.code import NULL, Value, constant, element_of
from arrkernel.cpu.context import (
    BAD_ARGUMENTS,
    CALL,
    CALL_TYPE,
    FAILED,
    FLAG,
    FLAG_FIELD,
    Module,
)
from arrkernel.cpu.emitter import Emitter
from arrkernel.cpu.ownership import Pointer
from arrkernel.cpu.sharing import is_dense

ENTRY = "run"
ELAPSED = "elapsed"  # A global: the nanoseconds that the latest call took.
_STATEMENTS_WITH_THE_GIL = 2**18
_SELF, _ARGUMENTS, _COUNT = Value("%self", "ptr"), Value("%arguments", "ptr"), Value("%count")


def write_entry(module: Module, program: ir.Program) -> None:
    _Entry(module, program).write()


class _Entry:
    def __init__(self, module: Module, program: ir.Program) -> None:
        self.module, self.program = module, program
        header = f"define ptr @{ENTRY}({_SELF}, {_ARGUMENTS}, {_COUNT}) nounwind"
        self.emitter = Emitter(module, header)
        self.code, self.slots = self.emitter.code, self.emitter.slots
        self.objects: dict[Any, Value] = {}

    def write(self) -> None:
        code, emitter, program = self.code, self.emitter, self.program
        code.prologue.append(f"  {CALL.name} = alloca {CALL_TYPE}")
        code.emit(f"store {CALL_TYPE} zeroinitializer, {CALL}")
        thread, results = code.cell(NULL), code.cell(NULL)
        emitter.fail_if(code.compare("ne", _COUNT, len(program.params)), BAD_ARGUMENTS)
        self._unpack()

        is_long = self.module.planner.sizes.most(program.body) > _STATEMENTS_WITH_THE_GIL
        flag = "call ptr @ark_interrupt_flag()"
        code.emit(f"{FLAG.name} = {flag if is_long else 'freeze ptr @ark_never_interrupted'}")
        code.store(code.offset(CALL, "i64", FLAG_FIELD), FLAG)
        if is_long:
            thread.set(code.call("ptr", "PyEval_SaveThread"))
        started = code.call("i64", "ark_clock")
        values, filled = emitter.run_block(program.body)
        code.store(Value(f"@{ELAPSED}", "ptr"), code.sub(code.call("i64", "ark_clock"), started))
        if is_long:
            code.call("void", "PyEval_RestoreThread", thread.get())
            thread.set(NULL)
        # A thread that only waited may have seen an interrupt when all tasks were done.
        if is_long and self.module.uses_threads:
            self._give_up_unless(code.compare("eq", code.call("ptr", "PyErr_Occurred"), NULL))
        results.set(self._made(code.call("ptr", "PyTuple_New", constant(len(values)))))
        self._pack(results.get(), values, filled)
        code.emit(f"ret {results.get()}")

        code.start(FAILED)
        self.slots.empty_all()
        with code.when(code.compare("ne", thread.get(), NULL)):
            code.call("void", "PyEval_RestoreThread", thread.get())
        code.call("void", "Py_DecRef", results.get())
        code.emit(f"ret {code.call('ptr', 'ark_report_failure', self._constant(0), CALL)}")
        self.slots.declare()
        self.module.definitions += [f"@{ELAPSED} = global i64 0", code.text()]

    def _constant(self, position: int) -> Value:
        return self.code.call("ptr", "PyTuple_GetItem", _SELF, constant(position))

    def _give_up_unless(self, condition: Value) -> None:
        self.code.leave_if(self.code.negate(condition), FAILED, rare=True)

    def _made(self, result: Value) -> Value:
        self._give_up_unless(self.code.compare("ne", result, NULL))
        return result

    def _unpack(self) -> None:
        code, emitter = self.code, self.emitter
        for position, param in enumerate(self.program.params):
            given = self.objects[param] = code.load(code.offset(_ARGUMENTS, "ptr", position), "ptr")
            if isinstance(param, ir.Array):
                emitter.pointers[param] = Pointer(code.call("ptr", "ark_array_data", given), given)
                continue
            if param.dtype.kind == "f":
                value = code.call("double", "PyFloat_AsDouble", given)
                value = code.convert("fptrunc", value, element_of(param.dtype))
            elif param.dtype.kind == "b":
                value = code.compare("ne", code.call("i32", "PyObject_IsTrue", given), 0)
            else:
                value = code.call("i64", "PyLong_AsUnsignedLongLongMask", given)
                value = code.resize(value, element_of(param.dtype))
            emitter.values[param] = value
        if emitter.values:
            self._give_up_unless(code.compare("eq", code.call("ptr", "PyErr_Occurred"), NULL))

    def _pack(self, results: Value, values: list[Any], filled: list[int]) -> None:
        code, types = self.code, self.program.body.results
        # Whole arrays go first, so that they own their memory and the views of them do not.
        views = {s.array for s in self.program.body.body if isinstance(s, ir.View)}
        order = sorted(range(len(types)), key=lambda position: types[position] in views)
        fresh = {types[at]: values[at] for at in order if isinstance(values[at], Pointer)}
        fresh = {array: pointer for array, pointer in fresh.items() if array not in self.objects}
        homes = self._homes(fresh, filled)
        scratch = code.stack("i64")
        for position in order:
            kind, value = types[position], values[position]
            if isinstance(kind, ir.Array) and kind in self.objects:
                made = self.objects[kind]
                code.call("void", "Py_IncRef", made)
            elif isinstance(kind, ir.Array):
                made = self._array(kind, homes[kind], fresh, self._constant(1 + position))
                self.objects[kind] = self._made(made)
            else:
                code.store(scratch, code.resize(value, "i8") if kind.dtype == ir.BOOL else value)
                dtype = self._constant(1 + position)
                made = self._made(code.call("ptr", "ark_new_scalar", scratch, dtype, NULL))
            code.call("i32", "PyTuple_SetItem", results, constant(position), made)

    def _homes(self, fresh: dict[Any, Pointer], filled: list[int]) -> dict[Any, int]:
        """A slot for each array, which holds its block unless that of an earlier one does."""
        homes, left = {}, set(filled)
        unsure: dict[ir.Array, Pointer] = {}
        for array, pointer in fresh.items():
            if len(pointer.holders) == 1 and pointer.owner == pointer.address and not unsure:
                (slot,) = pointer.holders
                if slot in left:
                    homes[array] = slot
                    left.remove(slot)
                    continue
            unsure[array] = pointer
        slots = [self.slots.new() for _ in unsure]
        self.slots.hand_on(list(unsure.values()), slots, left)
        return homes | dict(zip(unsure, slots))

    def _array(self, array: ir.Array, home: int, fresh: dict[Any, Pointer], dtype: Value) -> Value:
        code, emitter, pointer = self.code, self.emitter, fresh[array]
        base = pointer.owner
        is_alone = len(self.module.planner.aliases.closure([array]) & fresh.keys()) == 1
        for other, its in fresh.items() if not is_alone else ():
            if other in self.objects and not its.holders.isdisjoint(pointer.holders):
                is_same = code.compare("eq", its.owner, pointer.owner)
                base = code.select(is_same, self.objects[other], base)
        size = array.dtype.itemsize
        numbers = emitter.atoms([*array.shape, *(stride * size for stride in array.strides)])
        layout = code.stack(f"[{len(numbers)} x i64]")
        for position, number in enumerate(numbers):
            code.store(code.offset(layout, "i64", position), number)
        return code.call(
            "ptr",
            "ark_new_result",
            self.slots.address(home),
            base,
            pointer.address,
            dtype,
            constant(len(array.shape), "i32"),
            layout,
            constant(size),
            emitter.atom(array.size * size) if is_dense(array) else constant(-1),
            constant(is_alone, "i1"),
        )
