"""Input arrays: their IR types, and the guards on their sizes, strides, flags and overlaps.

Sizes and strides are constants until one is seen to change. It is then a variable within a *size
class*, a range narrow enough for one choice of kernel to suit all of it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from arrkernel import ir, library
from arrkernel.errors import CompileError
from arrkernel.frontend.guards import Guards
from arrkernel.frontend.interface import History
from arrkernel.ir import Atom, Const, Var
from arrkernel.ir.values import spell_polynomial
from arrkernel.library import Tensor
from arrkernel.library.device_array import DeviceArray

ARRAY_TYPES = (np.ndarray, np.memmap, DeviceArray)
_CLASS_TOPS = (1, 2**5, 2**10, 2**15, 2**20, 2**25, 2**31 - 1, 2**48)
_C_ORDER, _F_ORDER, _ALIGNED, _WRITEABLE = 0x1, 0x2, 0x100, 0x400  # Bits of `flags.num`.
_CHANGES = "changes"
_MOST_PAIRS = 12  # Beyond this, sorting the arrays by address beats testing each pair.


@dataclass
class ArrayInput:
    value: Any
    variable: str
    tensor: Tensor
    flags: int  # The bits that must be set.


def geometry(array: Any) -> np.ndarray:
    return array.geometry() if type(array) is DeviceArray else array


def refusal(array: Any) -> str | None:
    """Why an array cannot be a parameter, if it cannot."""
    if array.dtype not in library.DTYPES:
        return f"has dtype {array.dtype}, which does not compile; convert it with astype"
    unit = library.real_dtype(array.dtype).itemsize
    can_be_copied = type(array) is not DeviceArray and array.flags.forc
    if not (geometry(array).flags.aligned or can_be_copied) or any(
        stride % unit for stride in array.strides
    ):
        return "is not aligned in memory; copy it"
    return None


def has_distinct_elements(array: Any) -> bool:
    """Whether no two elements share memory. It may say no wrongly."""
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape)):
        if size > 1 and stride < reach:
            return 0 in array.shape
        reach += stride * (size - 1)
    return True


def overlapping(arrays: Sequence[Any], written: Sequence[bool]) -> set[tuple[int, int]]:
    """The positions of the pairs that may share memory, and of which one is written."""
    spans = sorted((*byte_bounds(geometry(a)), k) for k, a in enumerate(arrays) if a.size)
    pairs = set()
    unfinished: list[tuple[int, int]] = []
    for start, end, position in spans:
        unfinished = [(reach, other) for reach, other in unfinished if reach > start]
        pairs |= {(min(position, other), max(position, other)) for _, other in unfinished}
        unfinished.append((end, position))
    # Two mappings of one file share memory at different addresses.
    mapped = [k for k, array in enumerate(arrays) if type(array) is np.memmap]
    pairs.update(itertools.combinations(mapped, 2))
    return {(first, second) for first, second in pairs if written[first] or written[second]}


class Layouts:
    def __init__(self, guards: Guards, history: History) -> None:
        self.guards = guards
        self.history = history
        self.inputs: list[ArrayInput] = []
        self.variables: dict[Var, str] = {}  # The code for each size or stride that may change.
        self._sizes: dict[int, Var] = {}

    def admit(self, value: Any, variable: str, label: str) -> Tensor:
        guards, layout = self.guards, geometry(value)
        dtype = np.dtype(value.dtype.str)
        known = guards.constant(dtype)
        guards.require(f"{variable}.dtype is {known} or {variable}.dtype == {known}")
        shape = self._shape(value.shape, variable, label)
        real, pair = library.real_dtype(dtype), [Const(2)] * (dtype.kind == "c")
        flags = _ALIGNED * layout.flags.aligned
        if layout.flags.forc:
            order = sorted(range(value.ndim), reverse=not layout.flags.c_contiguous)
            strides = ir.dense_strides(shape + pair, order + [value.ndim] * len(pair))
            flags |= _C_ORDER if layout.flags.c_contiguous else _F_ORDER
        else:
            strides = (*self._strides(value, shape, variable, label), *[ir.ONE] * len(pair))
        array = ir.Array(label if label.isidentifier() else "", real, shape + pair, strides)
        tensor = Tensor.of(array, dtype, "param", layout.flags.writeable)
        if type(value) is DeviceArray:
            guards.require(f"{variable}.target == {value.target!r}")
        self.inputs.append(ArrayInput(value, variable, tensor, flags))
        return tensor

    def _changes(self, key: str, number: int) -> bool:
        if self.history.seen.setdefault(key, number) != number:
            self.history.seen[key] = _CHANGES
        return self.history.seen[key] is _CHANGES

    def _variable(self, name: str, number: int, code: str) -> Var:
        top = next(k for k, top in enumerate(_CLASS_TOPS) if abs(number) <= top)
        low, high = _CLASS_TOPS[top - 1] + 1, _CLASS_TOPS[top]
        low, high = (low, high) if number > 0 else (-high, -low)
        var = Var(name, ir.INT64, (low, high), number)
        self.variables[var] = self.guards.fetch(code)
        self.guards.require(f"{low} <= {self.variables[var]} <= {high}")
        return var

    def _shape(self, sizes: Sequence[int], variable: str, label: str) -> list[Atom]:
        """Sizes of 0 and 1 stay constants, since they change what an operation means."""
        shape: list[Atom] = []
        for axis, size in enumerate(sizes):
            if self._changes(f"size {axis} of {len(sizes)} of {label}", size) and size > 1:
                if size not in self._sizes:
                    code = f"{variable}.shape[{axis}]"
                    self._sizes[size] = self._variable("n", size, code)
                shape.append(self._sizes[size])
            else:
                shape.append(Const(size))
        self.guards.require(f"{variable}.shape == {self._spell(shape)}")
        return shape

    def _strides(self, value: Any, shape: list[Atom], variable: str, label: str) -> list[Atom]:
        """A stride that just spans the next faster axis is a product, so reshapes can see that."""
        unit = library.real_dtype(value.dtype).itemsize
        strides: dict[int, Atom] = {}
        spanned: Atom = Const(value.itemsize // unit)
        for axis in sorted(range(value.ndim), key=lambda axis: abs(value.strides[axis])):
            step = value.strides[axis] // unit
            changes = self._changes(f"stride {axis} of {value.ndim} of {label}", step)
            if abs(step) == abs(spanned.estimate()):
                strides[axis] = spanned if step == spanned.estimate() else -spanned
            elif changes and abs(step) > 1:
                code = f"{variable}.strides[{axis}] // {unit}"
                strides[axis] = self._variable("stride", step, code)
            else:
                strides[axis] = Const(step)
            if step:
                spanned = strides[axis] * shape[axis]
        ordered = [strides[axis] for axis in range(value.ndim)]
        self.guards.require(f"{variable}.strides == {self._spell([s * unit for s in ordered])}")
        return ordered

    def _spell(self, atoms: Sequence[Atom]) -> str:
        return f"({''.join(spell_polynomial(a, self.variables.get) + ', ' for a in atoms)})"

    def guard_flags(self, written: set[ir.Array]) -> None:
        """An array that is only read may be read-only next time, but not the other way round."""
        for each in self.inputs:
            is_written = each.tensor.buffer.array in written
            mask = each.flags | _ALIGNED | _WRITEABLE * (is_written or not each.tensor.writeable)
            bits = each.flags | _WRITEABLE * is_written
            layout = each.variable + ".geometry()" * (type(each.value) is DeviceArray)
            self.guards.require(f"{layout}.flags.num & {mask} == {bits}")

    def realigned(self, program: ir.Program, written: set[ir.Array]) -> dict[Any, str]:
        """Code for copies of the unaligned inputs, such as the blocks that Dask sends its workers.
        A copy serves only if nothing could tell it from the original."""
        copies = {x.tensor.buffer.array: x.variable for x in self.inputs if not x.flags & _ALIGNED}
        if copies:
            results = (value for value in program.body.results if isinstance(value, ir.Array))
            if not copies.keys().isdisjoint(ir.Aliases(program).closure([*written, *results])):
                raise CompileError("an array is not aligned in memory; copy it")
        return {array: f"{variable}.copy('A')" for array, variable in copies.items()}

    def guard_overlaps(self, program: ir.Program, written: set[ir.Array]) -> frozenset[Any]:
        """The pairs of parameters that overlap now. The guards see to it that no others do."""
        params = set(program.params)
        used = [each for each in self.inputs if each.tensor.buffer.array in params]
        writes = tuple(each.tensor.buffer.array in written for each in used)
        for each in itertools.compress(used, writes):
            if not each.flags & (_C_ORDER | _F_ORDER):
                test = f"{self.guards.constant(has_distinct_elements)}({each.variable})"
                self.guards.require(f"{test} is {has_distinct_elements(each.value)}")
                if not has_distinct_elements(each.value):
                    raise CompileError("an array whose elements share memory is written; copy it")
        if not any(writes) or len(used) < 2:
            return frozenset()
        found = overlapping([each.value for each in used], writes)
        is_plain = all(type(each.value) is np.ndarray for each in used)
        if is_plain and sum(writes) * (len(used) - 1) <= _MOST_PAIRS:
            for first, second in itertools.combinations(range(len(used)), 2):
                if (writes[first] or writes[second]) and (first, second) not in found:
                    self._guard_apart(used[first].variable, used[second].variable)
        else:
            variables = "".join(f"{each.variable}, " for each in used)
            pairs = f"{self.guards.constant(overlapping)}(({variables}), {writes})"
            self.guards.require(f"{pairs} <= {self.guards.constant(found)}")
        return frozenset(frozenset(used[k].tensor.buffer.array for k in pair) for pair in found)

    def _guard_apart(self, first: str, second: str) -> None:
        owners = f"{first}.base is None is {second}.base and {first} is not {second}"
        shared = f"{self.guards.constant(np.may_share_memory)}({first}, {second})"
        self.guards.require(f"{owners} or not {shared}")
