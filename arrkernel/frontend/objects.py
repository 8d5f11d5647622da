"""Attributes and items of everything but arrays: modules, plain objects, lists and dicts.

A live object's attribute or item is a place, like a variable: read once as a guarded input,
and written back only when the whole region has succeeded.
"""

from __future__ import annotations

import enum
import inspect
import operator
import types
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from arrkernel import library
from arrkernel.errors import CompileError
from arrkernel.frontend import layouts, limits
from arrkernel.frontend.advice import advice_on
from arrkernel.frontend.branches import branch, select
from arrkernel.frontend.inputs import MAPPINGS, is_named_tuple
from arrkernel.frontend.interface import UNBOUND
from arrkernel.frontend.state import Live, Place
from arrkernel.frontend.values import (
    Closure,
    Items,
    Lost,
    Parent,
    Partial,
    assemble,
    leaves,
    map_leaves,
)
from arrkernel.ir import Atom
from arrkernel.library import Method, Tensor, WouldRaise, operators

if TYPE_CHECKING:
    from arrkernel.frontend.evaluator import Evaluator

_PLAIN_GETTERS = (object.__getattribute__, types.SimpleNamespace.__getattribute__)
_PLAIN_SETTERS = (object.__setattr__, types.SimpleNamespace.__setattr__)
_BINDERS = (types.FunctionType, staticmethod, classmethod)  # Reading these runs no user's code.
_UNCHANGING = (np.dtype, np.finfo, np.iinfo, np.ufunc, str, slice, range)
_CONTAINER_OPERATORS = (operator.getitem, operator.setitem, operator.contains)
_MISSING = object()


def refusal(value: Any, action: str = "computing with") -> CompileError:
    if isinstance(value, Lost):
        return CompileError(f"{value.what} is used outside the loop or branch that made it")
    if not isinstance(value, Live):
        return CompileError(f"{action} a {type_of(value).__name__} does not compile")
    kind, label = type(value.value), value.label
    if kind in layouts.ARRAY_TYPES:
        return CompileError(f"{label} {layouts.refusal(value.value)}")
    if kind is int:
        return CompileError(f"{label} does not fit 64 bits")
    advice = advice_on(value.value)
    return CompileError(f"{action} {label}, a {kind.__name__}, does not compile; {advice}")


def type_of(value: Any) -> type:
    if isinstance(value, Live):
        return type(value.value)
    if isinstance(value, Closure):
        return types.FunctionType
    if isinstance(value, Lost):
        raise refusal(value)
    if isinstance(value, (Partial, Items, Method)):
        raise CompileError("the type of a method or an iterator is not known when compiling")
    return library.type_of(value)


def for_library(ev: Evaluator, value: Any) -> Any:
    """A value with live lists opened. The library can do nothing with other objects but call."""

    def admitted(leaf: Any) -> Any:
        if isinstance(leaf, Live) and type(leaf.value) is list:
            return [for_library(ev, ev.read((leaf, k))) for k in range(ev.inputs.length(leaf))]
        if isinstance(leaf, (Lost, dict)) or (isinstance(leaf, Live) and not callable(leaf.value)):
            raise refusal(leaf)
        return leaf

    return map_leaves(admitted, value)


def lists_as_arrays(ev: Evaluator, function: Any, args: Sequence[Any]) -> Sequence[Any]:
    """Where NumPy would convert a long live list of numbers, the entry does."""
    if not any(isinstance(arg, Live) for arg in args):
        return args
    is_numpys = isinstance(function, np.ufunc) or getattr(function, "__module__", "") == "numpy"
    is_operand = isinstance(args[0], Tensor) or (
        isinstance(args[-1], Tensor) and function not in _CONTAINER_OPERATORS
    )

    def converted(arg: Any) -> Any:
        is_list = isinstance(arg, Live) and type(arg.value) is list
        if not is_list or any(holder is arg for holder, _ in ev.state.assigned):
            return arg
        array = ev.inputs.as_array(arg)
        return arg if array is None else library.copy(ev, array)

    return [*map(converted, args)] if is_numpys or is_operand else args


def opened(ev: Evaluator, value: Any) -> Any:
    """A copy of nested tuples, lists and dicts, none of which is live."""
    if isinstance(value, Live) and type(value.value) is list:
        value = [ev.read((value, k)) for k in range(ev.inputs.length(value))]
    if isinstance(value, (Live, dict)) and type_of(value) is dict:
        return {key: opened(ev, get_item(ev, value, key)) for key in keys_of(ev, value)}
    if isinstance(value, (tuple, list)):
        return assemble(type(value), [opened(ev, item) for item in value])
    return value


def tree_leaves(tree: Any) -> list[Any]:
    if not isinstance(tree, (tuple, list, dict)):
        return [tree]
    parts = tree.values() if isinstance(tree, dict) else tree
    return [leaf for part in parts for leaf in tree_leaves(part)]


def refill(ev: Evaluator, tree: Any, new: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        return ev.own({key: refill(ev, part, new) for key, part in tree.items()})
    if isinstance(tree, (tuple, list)):
        return ev.own(assemble(type(tree), [refill(ev, part, new) for part in tree]))
    return next(new)


# Attributes


def get_attribute(ev: Evaluator, value: Any, name: str) -> Any:
    if name.startswith("__") and not name.endswith("__"):
        raise CompileError(f"the private name {name} does not compile")
    if isinstance(value, types.ModuleType):
        getattr(value, name, None)  # NumPy imports some submodules on first use.
        return _present(ev, (ev.inputs.module(value), name), type(value) is types.ModuleType)
    if library.is_number(value) or isinstance(value, (Tensor, library.Range)):
        return library.attribute(ev, value, name)
    if isinstance(value, Parent):
        return _inherited(ev, value, name)
    if isinstance(value, str) and hasattr(str, name):
        return Method(name, _on_known, getattr(value, name))
    if isinstance(value, enum.Enum) and name in ("name", "value"):
        return _present(ev, (ev.inputs.holder(value), f"_{name}_"), is_certain=True)
    if isinstance(value, _UNCHANGING):
        if not hasattr(value, name):
            raise WouldRaise(f"a {type(value).__name__} has no attribute {name}")
        return getattr(value, name)
    if (method := METHODS.get((type_of(value), name))) is not None:
        return Method(name, method, value)
    if is_named_tuple(type(value)) and name in value._fields:
        return value[value._fields.index(name)]
    if isinstance(value, type) and type(value).__getattribute__ is type.__getattribute__:
        holder = ev.inputs.holder(value)
        return _present(ev, (holder, name), is_certain=False)
    return _object_attribute(ev, value, name)


def _inherited(ev: Evaluator, parent: Parent, name: str) -> Any:
    order = type_of(parent.receiver).__mro__
    later = order[order.index(parent.after) + 1 :] if parent.after in order else ()
    owner = next((kind for kind in later if name in vars(kind)), None)
    if owner is None or not isinstance(vars(owner)[name], types.FunctionType):
        raise CompileError(f"super().{name} is not a plain method, so it does not compile")
    return Partial(get_attribute(ev, owner, name), (parent.receiver,))


def _object_attribute(ev: Evaluator, value: Any, name: str) -> Any:
    kind = type_of(value)
    declared = inspect.getattr_static(kind, name, _MISSING) if name in dir(kind) else _MISSING
    if isinstance(declared, property) and declared.fget:
        getter = ev.inputs.load(declared.fget, f"{ev.guards.constant(kind)}.{name}.fget", name)
        return ev.invoke(getter, [value], {})
    if is_named_tuple(kind) and isinstance(declared, types.FunctionType):
        return Partial(get_attribute(ev, kind, name), (value,))
    if isinstance(value, Live) and kind.__getattribute__ in _PLAIN_GETTERS:
        is_stored = name in getattr(value.value, "__dict__", ()) or ev.is_assigned((value, name))
        is_found = is_stored or declared is not _MISSING or not hasattr(kind, "__getattr__")
        is_computed = hasattr(type(declared), "__get__") and not isinstance(declared, _BINDERS)
        is_shadowed = is_stored and not hasattr(type(declared), "__set__")
        is_slot = isinstance(declared, types.MemberDescriptorType)
        if is_found and (not is_computed or is_shadowed or is_slot):
            return _present(ev, (value, name), is_certain=True)
    raise refusal(value, f"using .{name} of")


def _present(ev: Evaluator, place: Place, is_certain: bool) -> Any:
    if not is_certain and not ev.is_assigned(place) and ev.inputs.original(place) is UNBOUND:
        raise CompileError(f"the attribute {place[1]} is missing")
    return ev.read(place)


def set_attribute(ev: Evaluator, target: Any, name: str, value: Any) -> None:
    if isinstance(target, Tensor):
        library.set_attribute(ev, target, name, for_library(ev, value))
        return
    if isinstance(target, Live) and type(target.value).__setattr__ in _PLAIN_SETTERS:
        declared = inspect.getattr_static(type(target.value), name, _MISSING)
        has_room = hasattr(target.value, "__dict__") and not hasattr(type(declared), "__set__")
        is_plain = type(target.value).__getattribute__ in _PLAIN_GETTERS and name[:2] != "__"
        if is_plain and (has_room or isinstance(declared, types.MemberDescriptorType)):
            _store(ev, (target, name), value)
            return
    raise refusal(target, f"setting .{name} of")


def _store(ev: Evaluator, place: Place, value: Any) -> None:
    """`self.x += dx` stores the array that is there already."""
    if ev.current(place) is not value:
        ev.assign(place, value)


# Items


def get_item(ev: Evaluator, container: Any, key: Any) -> Any:
    if _is_spelt_at_run_time(container, key):
        choices = _matching_keys(ev, container, key)
        ev.require(ev.any_of(holds for holds, _ in choices), "a key is missing")
        return _one_of(ev, [(holds, get_item(ev, container, one)) for holds, one in choices])
    if isinstance(container, dict):
        if _key(ev, key) not in container:
            raise WouldRaise("a key is missing")
        return container[_key(ev, key)]
    if place := _item_place(ev, container, key):
        return ev.read(place)
    if isinstance(container, (tuple, list)) and library.is_known(key):
        try:
            found = container[key]
        except (IndexError, TypeError) as error:
            raise WouldRaise(str(error)) from None
        return ev.own(found) if isinstance(key, slice) and type(found) is list else found
    return ev.apply(operator.getitem, [container, key])


def _is_spelt_at_run_time(container: Any, key: Any) -> bool:
    has_letters = any(isinstance(leaf, library.Letter) for leaf in leaves(key))
    return has_letters and type_of(container) in MAPPINGS


def _matching_keys(ev: Evaluator, mapping: Any, key: Any) -> list[tuple[Atom, Any]]:
    """Each of a dict's keys, and when it is this one."""
    equals = lambda one: library.truth(ev, ev.apply(operator.eq, [key, one]))
    return [(equals(one), one) for one in keys_of(ev, mapping)]


def _one_of(ev: Evaluator, choices: Sequence[tuple[Atom, Any]]) -> Any:
    if all(library.is_number(value) for _, value in choices):
        return library.either(ev, choices)
    return select(ev, choices, lambda value: value)


def set_item(ev: Evaluator, container: Any, key: Any, value: Any) -> None:
    if isinstance(container, dict):
        if (key := _key(ev, key)) in container:
            ev.assign((ev.contents(container), key), value)
        else:
            ev.mutable(container)[key] = value
    elif type(container) is list:
        position = ev.known(key, "the place assigned in a list")
        if not isinstance(position, int) or not -len(container) <= position < len(container):
            raise CompileError("only an existing item of a list can be assigned")
        ev.assign((ev.contents(container), position % len(container)), value)
    elif isinstance(container, Live):
        if type(container.value) is list:
            key = ev.known(key, "the place assigned in a list")
            ev.inputs.length(container)
            if container in ev.inputs.converted:
                raise refusal(container, "assigning to an item of")
        place = _item_place(ev, container, key)
        is_new = place and not ev.is_assigned(place) and ev.inputs.peek(place) is UNBOUND
        kind = type(container.value)
        if place is None or not (kind is dict or (kind is list and not is_new)):
            raise refusal(container, "assigning to an item of")
        _store(ev, place, value)
    else:
        ev.apply(operator.setitem, [container, key, value])


def _item_place(ev: Evaluator, container: Any, key: Any) -> Place | None:
    if not isinstance(container, Live):
        return None
    if type(container.value) in MAPPINGS:
        return container, _key(ev, key)
    if type(container.value) is list and type(key) is int:
        position = key if key >= 0 else key + ev.inputs.length(container)
        if 0 <= position < len(container.value):
            ev.guards.require(f"len({container.variable}) > {position}")
            return container, position
    return None


def _key(ev: Evaluator, key: Any) -> Any:
    known = ev.known(key, "a key of a dict")
    if isinstance(known, (list, dict, slice)):
        raise WouldRaise("a key is not hashable")
    return known


def keys_of(ev: Evaluator, mapping: Any) -> tuple[Any, ...]:
    if isinstance(mapping, dict):
        return tuple(mapping)
    keys = tuple(mapping.value)
    assigned = [key for holder, key in ev.state.assigned if holder is mapping]
    is_literal = all(type(leaf) in (str, int) for leaf in leaves(keys))
    if not is_literal or len(keys) > limits.UNROLLED or not set(assigned) <= set(keys):
        raise refusal(mapping, "going through the keys of")
    ev.guards.require(f"tuple({mapping.variable}) == {keys!r}")
    return keys


def entries_of(ev: Evaluator, mapping: Any) -> list[tuple[Any, Any]]:
    """For `**mapping`."""
    if type_of(mapping) not in MAPPINGS:
        raise refusal(mapping, "unpacking")
    return [(key, get_item(ev, mapping, key)) for key in keys_of(ev, mapping)]


def contains(ev: Evaluator, container: Any, key: Any) -> Any:
    if _is_spelt_at_run_time(container, key):
        matches = _matching_keys(ev, container, key)
        return library.scalar(bool, [ev.any_of(holds for holds, _ in matches)])
    if type_of(container) in MAPPINGS:
        return _key(ev, key) in keys_of(ev, container)
    return ev.apply(operator.contains, [container, key])


def length_of(ev: Evaluator, value: Any) -> Any:
    if isinstance(value, Live) and type(value.value) is list:
        return ev.inputs.length(value)
    if isinstance(value, (tuple, list, str)):
        return len(value)
    if isinstance(value, (Live, dict)) and type_of(value) in MAPPINGS:
        return len(keys_of(ev, value))
    return ev.apply(len, [value])


# Methods of lists and dicts


def _on_known(ev: Evaluator, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    known = {name: ev.known(value, "an argument") for name, value in kwargs.items()}
    return operators.evaluate(method, *ev.known(args, "an argument"), **known)


def _append(ev: Evaluator, sequence: Any, value: Any) -> None:
    ev.mutable(sequence).append(value)


def _insert(ev: Evaluator, sequence: Any, position: Any, value: Any) -> None:
    operators.evaluate(ev.mutable(sequence).insert, ev.known(position, "a place in a list"), value)


def _pop(ev: Evaluator, sequence: Any, position: Any = -1) -> Any:
    return operators.evaluate(ev.mutable(sequence).pop, ev.known(position, "a place in a list"))


def _index(ev: Evaluator, sequence: Any, value: Any) -> Any:
    known = ev.known((for_library(ev, sequence), value), "a list that is searched")
    return operators.evaluate(known[0].index, known[1])


def _get(ev: Evaluator, mapping: Any, key: Any, default: Any = None) -> Any:
    is_there = library.truth(ev, contains(ev, mapping, key))
    return branch(ev, is_there, lambda: get_item(ev, mapping, key), lambda: default)


def _view(pick: Any) -> Any:
    def method(ev: Evaluator, mapping: Any) -> Items:
        keys = keys_of(ev, mapping)
        item = lambda k: pick(keys[k.value], get_item(ev, mapping, keys[k.value]))
        return ev.own(Items(library.to_index(ev, len(keys)), item, must_unroll=True))

    return method


_MAPPING_METHODS = {
    "get": _get,
    "keys": _view(lambda key, value: key),
    "values": _view(lambda key, value: value),
    "items": _view(lambda key, value: (key, value)),
}
METHODS: dict[tuple[type, str], Any] = {
    (list, "append"): _append,
    (list, "insert"): _insert,
    (list, "pop"): _pop,
    (list, "reverse"): lambda ev, sequence: ev.mutable(sequence).reverse(),
    (list, "extend"): lambda ev, sequence, more: ev.mutable(sequence).extend(ev.unpack(more)),
    (list, "copy"): lambda ev, sequence: ev.own(ev.unpack(sequence)),
    (list, "index"): _index,
    (tuple, "index"): _index,
    **{(kind, name): one for kind in MAPPINGS for name, one in _MAPPING_METHODS.items()},
}
