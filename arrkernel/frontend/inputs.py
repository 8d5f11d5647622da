"""Live Python objects into compile-time values, with a guard for everything that is assumed.

Numbers and arrays become parameters. What cannot change, like a ufunc or a string, stands for
itself. Any other object is `Live`: only its type is assumed, and its parts are read on demand.
"""

import builtins
import enum
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from arrkernel import ir, library
from arrkernel.errors import CompileError, TargetError
from arrkernel.frontend import limits
from arrkernel.frontend.guards import Guards
from arrkernel.frontend.interface import UNBOUND, Borrow, History
from arrkernel.frontend.layouts import ARRAY_TYPES, Layouts, geometry, refusal
from arrkernel.frontend.state import Live, Place
from arrkernel.frontend.values import Partial, assemble
from arrkernel.ir import Atom, Const, Var
from arrkernel.ir.memory import address_of
from arrkernel.ir.ops import evaluate
from arrkernel.ir.values import spell_polynomial
from arrkernel.library import Range, Scalar
from arrkernel.library.device_array import is_foreign
from arrkernel.library.mapping import vectorized

MAPPINGS: tuple[type, ...] = (dict, getattr(builtins, "frozendict", dict))
_LAZY_IMPORT = getattr(types, "LazyImportType", None)
_SINGLETONS = (
    type,
    enum.Enum,
    types.ModuleType,
    np.ufunc,
    type(None),
    type(...),
    np.finfo,
    np.iinfo,
)
_NUMBER_MODULES = ("numpy", "math", "cmath")  # Whose numbers, like pi, are constants.
_INT_CLASSES = ((-(2**31), 2**31), (-(2**63), 2**63 - 1))  # In the first, sums cannot overflow.
_TESTS = {"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}"}
_TESTS |= {"and": "{} and {}", "or": "{} or {}", "not": "not {}"}
_MOST_LENGTHS = 3


class Inputs:
    def __init__(
        self, b: ir.Builder, guards: Guards, history: History, borrow: Borrow | None
    ) -> None:
        self.b = b
        self.borrow = borrow
        self.guards = guards
        self.history = history
        self.layouts = Layouts(guards, history)
        self.originals: dict[Place, Any] = {}  # What has been read from each place.
        self.arguments: dict[Place, tuple[Any, str]] = {}  # The region's locals, and their code.
        self.labels: Mapping[str, str] = {}  # Better names for some of those.
        self.converted: dict[Live, Any] = {}  # The lists that the entry makes arrays of.
        self._computed: dict[Atom, Any] = {}
        self._numbers: dict[Var, tuple[Any, str]] = {}  # Each parameter's value now, and its code.
        self._objects: dict[int, tuple[Any, Any]] = {}  # By id: a live object, and what it became.
        self._variables: dict[int, tuple[Any, str]] = {}  # By id: a value, and where it came from.

    def release(self) -> None:
        """Let go of the user's objects now, without waiting for the cycle collector."""
        for _, loaded in self._objects.values():
            if isinstance(loaded, Live):
                loaded.value = None
        for table in (self._objects, self.arguments, self.layouts.inputs):
            table.clear()

    def variable_of(self, value: Any) -> str | None:
        """The entry's variable for a value, if the value is an input."""
        return self._variables.get(id(value), (None, None))[1]

    def parameters(self) -> dict[ir.Binder, str]:
        """The code for each possible parameter. Sizes come first, as arrays' types need them."""
        arrays = {each.tensor.buffer.array: each.variable for each in self.layouts.inputs}
        numbers = {var: code for var, (_, code) in self._numbers.items()}
        return {**self.layouts.variables, **numbers, **arrays}  # type: ignore[dict-item]

    # Loading

    def load(self, value: Any, code: str, label: str) -> Any:
        guards, kind = self.guards, type(value)
        if kind not in library.NUMBERS and kind not in ARRAY_TYPES and self._pin(value, code):
            return value
        variable = guards.fetch(code)
        if id(value) in self._objects:
            loaded = self._objects[id(value)][1]
            guards.require(f"{variable} is {self.variable_of(loaded)}")
            return loaded
        guards.require_same(f"type({variable})", kind)
        loaded = self._open(value, variable, label)
        self._variables.setdefault(id(loaded), (loaded, variable))
        if isinstance(loaded, (Live, library.Tensor)):
            self._objects[id(value)] = value, loaded
        return loaded

    def _pin(self, value: Any, code: str) -> bool:
        """Guard a value that stands for itself, if it is one."""
        guards = self.guards
        if isinstance(value, np.dtype) or type(value) in (str, bytes):
            guards.require_same(f"type({guards.fetch(code)})", type(value))
            guards.require(f"{guards.fetch(code)} == {guards.constant(value)}")
        elif type(value) is types.BuiltinFunctionType:
            if not isinstance(value.__self__, (types.ModuleType, np.ufunc)):
                return False
            guards.require_same(f"type({guards.fetch(code)})", type(value))
            guards.require(f"{guards.fetch(code)} == {guards.constant(value)}")
        elif isinstance(value, _SINGLETONS) or _is_numpys(value) or library.knows(value):
            guards.require_same(code, value)
        else:
            return False
        return True

    def _open(self, value: Any, variable: str, label: str) -> Any:
        guards, kind = self.guards, type(value)

        def part(name: str) -> Any:
            return self.load(getattr(value, name), f"{variable}.{name}", f"{label}.{name}")

        if kind in library.NUMBERS:
            return self._number(value, variable, label)
        if kind in ARRAY_TYPES:
            if refusal(value) is None:
                return self.layouts.admit(value, variable, label)
            guards.require(f"{guards.constant(refusal)}({variable})")
        elif kind is tuple or is_named_tuple(kind):
            if len(value) <= limits.ITEMS:
                return assemble(kind, self._items(value, variable, label))
            guards.require(f"len({variable}) > {limits.ITEMS}")
        elif kind is slice:
            return slice(part("start"), part("stop"), part("step"))
        elif kind is range:
            return self._range(value, variable, label)
        elif kind is types.MethodType:
            return Partial(part("__func__"), (part("__self__"),))
        elif kind is functools.partial:
            keywords = self.keywords(value.keywords, f"{variable}.keywords", label)
            return Partial(part("func"), part("args"), keywords)
        elif kind is np.vectorize:
            guards.require(f"{guards.constant(_is_plain)}({variable}) is {_is_plain(value)}")
            if _is_plain(value):
                return vectorized(part("pyfunc"))
        elif self.borrow and hasattr(kind, "__cuda_array_interface__"):
            lent = _borrowed(self.borrow, value)
            code = f"{guards.constant(_borrowed)}({guards.constant(self.borrow)}, {variable})"
            guards.require_same(f"type({guards.fetch(code)})", type(lent))
            if lent is not None:
                return self.layouts.admit(lent, guards.fetch(code), label)
        return Live(value, variable, label)

    def _items(self, values: Any, variable: str, label: str) -> list[Any]:
        self.guards.require(f"len({variable}) == {len(values)}")
        return [self.load(x, f"{variable}[{k}]", f"{label}[{k}]") for k, x in enumerate(values)]

    def keywords(self, values: Mapping[str, Any], code: str, label: str) -> dict[str, Any]:
        self.guards.require(f"tuple({code}) == {tuple(values)!r}" if values else f"not {code}")
        return {
            name: self.load(value, f"{code}[{name!r}]", f"{label}.{name}" if label else name)
            for name, value in values.items()
        }

    def _number(self, value: Any, variable: str, label: str) -> Any:
        kind, name = type(value), label if label.isidentifier() else ""
        dtype, interval = library.NUMBERS[kind], None
        if kind is int:
            interval = next((c for c in _INT_CLASSES if c[0] <= value <= c[1]), None)
            if interval is None and 0 < value < 2**64:  # Fit only for uint64 arrays.
                self.guards.require(f"{variable} == {value}")
                return value
            if interval is None:
                self.guards.require(f"not {-(2**63)} <= {variable} < {2**64}")
                return Live(value, variable, label)
            self.guards.require(f"{interval[0]} <= {variable} <= {interval[1]}")
        parts = [(value, variable)]
        if dtype.kind == "c":
            parts = [(value.real, f"{variable}.real"), (value.imag, f"{variable}.imag")]
        typical = int(value) if dtype.kind in "iu" else None
        atoms = [Var(name, library.real_dtype(dtype), interval, typical) for _ in parts]
        self._numbers.update(zip(atoms, parts))
        return Scalar(kind, tuple(atoms))

    def _range(self, value: range, variable: str, label: str) -> Any:
        low, high = _INT_CLASSES[0]
        self.guards.require(f"{variable}.step == {value.step}")
        if not all(low <= end <= high for end in (value.start, value.stop)):
            self.guards.require(f"{variable} == {value!r}")
            return value
        codes = f"{variable}.start", f"{variable}.stop", f"len({variable})"
        numbers = value.start, value.stop, len(value)
        start, stop, count = (self.load(n, c, label).parts[0] for n, c in zip(numbers, codes))
        count.interval = (0, count.interval[1])
        return Range(start, stop, Const(value.step), count)

    # Places

    def original(self, place: Place) -> Any:
        """What a place held when the region began, or UNBOUND."""
        if place not in self.originals:
            self.originals[place] = self._read(place)
        return self.originals[place]

    def peek(self, place: Place) -> Any:
        """The live object in a place now, or UNBOUND. Nothing is guarded."""
        holder, name = place
        if not isinstance(holder, Live):
            return self.arguments.get(place, (UNBOUND,))[0]
        try:
            return holder.value[name] if is_subscripted(holder) else getattr(holder.value, name)
        except (LookupError, AttributeError, ValueError):
            return UNBOUND

    def spell(self, place: Place) -> str:
        holder, name = place
        if not isinstance(holder, Live):
            return self.arguments[place][1]
        if is_subscripted(holder):
            return f"{holder.variable}[{self.guards.constant(name)}]"
        return f"{holder.variable}.{name}"

    def _read(self, place: Place) -> Any:
        (holder, name), value = place, self.peek(place)
        if not isinstance(holder, Live):
            if place not in self.arguments:
                return UNBOUND
            if value is UNBOUND:
                self.guards.require_same(self.spell(place), UNBOUND)
                return UNBOUND
            return self.load(value, self.spell(place), self.labels.get(name, name))
        if value is UNBOUND:
            key = self.guards.constant(name)
            is_dict = type(holder.value) in MAPPINGS
            missing = f"{self.guards.constant(_lacks)}({holder.variable}, {key})"
            self.guards.require(f"{key} not in {holder.variable}" if is_dict else missing)
            return UNBOUND
        is_namespace = type(holder.value) is dict and "__name__" in holder.value
        if type(value) is _LAZY_IMPORT:
            if not (is_namespace and _is_loaded(value)):
                self.guards.require_same(f"type({self.spell(place)})", _LAZY_IMPORT)
                raise CompileError(f"{name} has yet to be imported, which its first use does")
            value = holder.value[name] = value.resolve()
        if is_namespace and type(value) is float and holder.value["__name__"] in _NUMBER_MODULES:
            self.guards.require_same(self.spell(place), value)
            return value
        return self.load(value, self.spell(place), _label(holder, name))

    def namespace(self, value: dict[str, Any], code: str, label: str = "") -> Live:
        """A module's globals. They are surely a dict, so that needs no guard."""
        variable = self.guards.fetch(code)
        if id(value) not in self._objects:
            self._objects[id(value)] = value, Live(value, variable, label)
        live = self._objects[id(value)][1]
        self._variables[id(live)] = live, live.variable
        if live.variable != variable:
            self.guards.require(f"{variable} is {live.variable}")
        return live

    def module(self, module: types.ModuleType) -> Live:
        return self.namespace(vars(module), self.guards.constant(vars(module)), module.__name__)

    def holder(self, pinned: Any) -> Live:
        """A class or an enum's member, as a holder of attributes."""
        if id(pinned) not in self._objects:
            label = getattr(pinned, "__name__", None) or str(pinned)
            self._objects[id(pinned)] = pinned, Live(pinned, self.guards.constant(pinned), label)
        return self._objects[id(pinned)][1]

    def builtin(self, name: str) -> Any:
        return self.original((self.module(builtins), name))

    def length(self, sequence: Live) -> int:
        """Of a live list. One that keeps changing its length is not worth compiling for."""
        length = len(sequence.value)
        seen = self.history.seen.setdefault(f"lengths of {sequence.label}", set())
        if length not in seen and len(seen) >= _MOST_LENGTHS:
            self.guards.require(f"len({sequence.variable}) not in {tuple(seen)}")
            raise CompileError(f"the list {sequence.label} keeps changing its length; use an array")
        if length > limits.ITEMS:
            self.guards.require(f"len({sequence.variable}) > {limits.ITEMS}")
            raise CompileError(f"{sequence.label} has over {limits.ITEMS} items; use an array")
        seen.add(length)
        self.guards.require(f"len({sequence.variable}) == {length}")
        return length

    def as_array(self, sequence: Live) -> Any:
        """A list of numbers as an array, unless it is short enough to be a shape or some axes."""
        code = f"{self.guards.constant(_long_list_as_array)}({sequence.variable})"
        array = self.converted.get(sequence) or self.load(
            _long_list_as_array(sequence.value), code, sequence.label
        )
        if isinstance(array, library.Tensor):
            self.converted[sequence] = array
        return self.converted.get(sequence)

    def gap(self, *buffers: library.Buffer) -> Atom | None:
        """Between two arrays that overlap now. The guards see to it that no others come to."""
        found = [x for one in buffers for x in self.layouts.inputs if x.tensor.buffer is one]
        values = [geometry(each.value) for each in found]
        if len(values) < 2 or not np.may_share_memory(values[0], values[1]):
            return None
        code = f"{self.guards.constant(_elements_apart)}({', '.join(x.variable for x in found)})"
        return self.load(_elements_apart(*values), code, "gap").parts[0]

    def guard_distinct(self, written: list[Place]) -> None:
        """Objects that are different now must stay so, if one is assigned where another is used."""
        holders: dict[Any, dict[Live, None]] = {}
        for holder, name in [*self.originals, *written]:
            if isinstance(holder, Live):
                holders.setdefault((type(holder.value), name), {})[holder] = None
        for holder, name in written:
            if isinstance(holder, Live):
                for other in holders[type(holder.value), name]:
                    if other is not holder:
                        self.guards.require(f"{holder.variable} is not {other.variable}")

    # Numbers that must be known

    def fix(self, atom: Atom) -> Any:
        """The value of an atom in this run, guarded; or None if it depends on the data."""
        needed: dict[Atom, Any] = {}
        value = self._value_now(atom, needed)
        for var in needed if value is not None else ():
            if isinstance(var, Var) and (code := self.code_of(var)):
                known = needed[var].item()
                if var.dtype.kind == "f":  # By text, so that -0.0 is not 0.0 and NaN is NaN.
                    code, known = f"float({code}).hex()", known.hex()
                self.guards.require(f"{code} == {known!r}")
        return value

    def is_fixed(self, atom: Atom) -> bool:
        return self._value_now(atom, self._computed) is not None

    def settle(self, condition: Atom) -> bool | None:
        """The truth in this run of a test of the inputs, guarded; or None for any other test."""
        if isinstance(condition, Const):
            return bool(condition.value)
        code = self._code(condition)
        if code is None:
            return None
        holds = bool(self._value_now(condition, {}))
        self.guards.require(code if holds else f"not {code}")
        return holds

    def _definition(self, atom: Atom) -> tuple[str, tuple[Atom, ...]] | None:
        found = ((op, self.b.operands(atom, op)) for op in ir.OPS)
        return next(((op, operands) for op, operands in found if operands), None)

    def code_of(self, atom: Atom) -> str | None:
        """Python for a constant, a parameter or a polynomial in them."""
        if isinstance(atom, Const):
            return self.guards.constant(atom.value)
        if atom in self._numbers:
            return self._numbers[atom][1]  # type: ignore[index]
        codes = {
            var: self.layouts.variables.get(var) or f"int({self._numbers[var][1]})"
            for var in atom.variables
            if var in self.layouts.variables or var in self._numbers
        }
        if len(codes) < len(atom.variables):
            return None
        return f"({spell_polynomial(atom, codes.get)})"

    def _code(self, atom: Atom) -> str | None:
        if code := self.code_of(atom):
            return code
        op, operands = self._definition(atom) or ("", ())
        codes = [self._code(operand) for operand in operands] if op in _TESTS else [None]
        return None if None in codes or atom.dtype != ir.BOOL else f"({_TESTS[op].format(*codes)})"

    def _value_now(self, atom: Atom, found: dict[Atom, Any]) -> Any:
        if isinstance(atom, Const):
            return atom.dtype.type(atom.value)
        if atom in found:
            return found[atom]
        value = None
        if not isinstance(atom, Var):
            parts = {var: self._value_now(var, found) for var in atom.variables}
            if all(part is not None for part in parts.values()):
                exact = atom.substitute({var: Const(part) for var, part in parts.items()})
                value = self._value_now(exact, found)
        elif atom in self._numbers:
            value = atom.dtype.type(self._numbers[atom][0])
        elif atom in self.layouts.variables:
            value = np.int64(atom.estimate())
        elif definition := self._definition(atom):
            operands = [self._value_now(operand, found) for operand in definition[1]]
            if all(operand is not None for operand in operands):
                with np.errstate(all="ignore"):
                    value = evaluate(definition[0], atom.dtype, operands)
        found[atom] = value
        return value


def is_named_tuple(kind: type) -> bool:
    """Whether a class is a named tuple that adds no state to its fields."""
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and not kind.__dictoffset__


def is_subscripted(holder: Live) -> bool:
    return type(holder.value) in (*MAPPINGS, list)


def _is_numpys(value: Any) -> bool:
    """Whether a value is one of NumPy's functions, or an index trick like `np.mgrid`."""
    if type(value) is type(np.sum):
        return True
    return type(value).__module__ == "numpy.lib._index_tricks_impl" or value is np.mgrid


def _is_loaded(lazy_import: Any) -> bool:
    """Whether resolving it runs no module's code. Only its `repr` tells what it stands for."""
    name = repr(lazy_import).split("'")[1]
    module, _, attribute = name.rpartition(".")
    return name in sys.modules or attribute in getattr(sys.modules.get(module), "__dict__", ())


def _is_plain(function: Any) -> bool:
    """Whether an `np.vectorize` has no options."""
    return not (function.otypes or function.signature or function.excluded or function.cache)


def _borrowed(borrow: Borrow, foreign: Any) -> Any:
    """Another library's GPU array as one of ours, or None if it cannot be."""
    try:
        array = borrow(foreign) if is_foreign(foreign) else None
    except (TargetError, TypeError, ValueError):
        return None
    return None if array is None or refusal(array) else array


def _long_list_as_array(items: list[Any]) -> np.ndarray | None:
    is_long = len(items) > limits.UNROLLED_TRIPS
    return np.array(items) if is_long and library.NUMBERS.keys() >= {*map(type, items)} else None


def _elements_apart(first: Any, second: Any) -> int:
    distance = address_of(geometry(first)) - address_of(geometry(second))
    return distance // library.real_dtype(first.dtype).itemsize


def _lacks(holder: Any, name: str) -> bool:
    return not hasattr(holder, name)


def _label(holder: Live, name: Any) -> str:
    if type(holder.value) is types.CellType:
        return holder.label
    if not holder.label:
        return str(name)
    kind = type(holder.value)
    is_item = kind is list or (kind in MAPPINGS and "__name__" not in holder.value)
    return f"{holder.label}[{name!r}]" if is_item else f"{holder.label}.{name}"
