"""The two ways into the partial evaluator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from arrkernel import ir, library
from arrkernel.errors import CompileError
from arrkernel.frontend.branches import branch
from arrkernel.frontend.evaluator import Evaluator
from arrkernel.frontend.guards import Guards
from arrkernel.frontend.interface import (
    RETURNED,
    Borrow,
    History,
    Region,
    Specialisation,
    Unsupported,
)
from arrkernel.frontend.outputs import Outputs
from arrkernel.frontend.peaks import Ledger
from arrkernel.frontend.state import FINISHED, JUMPS, RESULT, Frame, Live
from arrkernel.frontend.templates import narrow
from arrkernel.frontend.values import Choice
from arrkernel.library.device_array import DeviceArray


def specialise_region(
    region: Region,
    namespace: dict[str, Any],
    values: Sequence[Any],
    history: History,
    borrow: Borrow | None = None,
) -> Specialisation:
    """Compile a region for this namespace and these values of its locals."""
    variables = [f"a{number}" for number in range(len(region.locals))]
    with _evaluation(["namespace", *variables], history, borrow) as ev:
        live = ev.inputs.namespace(namespace, "namespace")
        names = frozenset(region.locals)
        frame = ev.frame = ev.root = Frame(names, live, region.file, region.lines, region.caller)
        ev.wanted = None if region.wanted is None else region.wanted | {RETURNED}
        ev.inputs.labels = region.labels
        for name, value, variable in zip(region.locals, values, variables, strict=True):
            ev.inputs.arguments[frame, name] = value, variable
        ledger = Ledger(ev)
        if RETURNED not in names:
            for statement in region.body:
                ev.run([statement])
                ledger.note(statement)
        else:
            ev.run(region.body)
            with ev.executing(region.body[-1]):
                result = lambda: ev.write(RETURNED, ev.state.get((frame, RESULT)))
                branch(ev, ev.flag(FINISHED), result)

        def new_locals(outputs: Outputs) -> str:
            return f"({''.join(outputs.new_locals.get(old, old) + ', ' for old in variables)})"

        made = _finish(ev, region.name, region, new_locals)
        is_wasteful = 0 < ledger.frugal_length < len(region.body)
        length = ledger.frugal_length if is_wasteful else None
        return replace(made, frugal_length=length, overwritten=_overwritten(ev, live))


def _overwritten(ev: Evaluator, namespace: Live) -> tuple[str, ...]:
    return tuple(
        place[1]
        for place, value in ev.state.assigned.items()
        if place[0] is namespace and not isinstance(value, Choice)
        if place not in ev.inputs.originals and place not in ev.unwanted
    )


def specialise_call(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    history: History,
    borrow: Borrow | None = None,
) -> Specialisation:
    """Compile a whole call. `entry(function, args, kwargs)` returns its result."""
    name, labels = _names(function, args)
    with _evaluation(["function", "args", "kwargs"], history, borrow) as ev:
        ev.frame = Frame((), Live({}, "", ""), "", ())
        callee = ev.inputs.load(function, "function", name)
        variables = ev.guards.unpack("args", len(args))
        positional = [*map(ev.inputs.load, args, variables, labels)]
        result = ev.invoke(callee, positional, ev.inputs.keywords(kwargs, "kwargs", ""))
        return _finish(ev, name, None, lambda outputs: outputs.code(narrow(ev, result)))


def _names(function: Any, args: Sequence[Any]) -> tuple[str, list[str]]:
    """For the program and its arguments. Where a function is passed first, as to a combinator or
    a gradient, the last arguments are that function's."""
    passed = args[0] if args and hasattr(args[0], "__code__") else None
    function = passed if passed and library.knows(function) else function
    function = getattr(function, "__ark_function__", function)
    code = getattr(function, "__code__", None)
    names = list(code.co_varnames[hasattr(function, "__self__") : code.co_argcount]) if code else []
    labels = [f"argument{number}" for number in range(len(args))]
    start = max(len(args) - len(names), 1) if function is passed else 0
    labels[start : start + len(names)] = names
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "function", labels[: len(args)]


@contextmanager
def _evaluation(
    parameters: Sequence[str], history: History, borrow: Borrow | None
) -> Iterator[Evaluator]:
    ev = Evaluator(Guards(parameters), history, borrow)
    try:
        yield ev
    except CompileError as error:
        failure = error if isinstance(error, Unsupported) else Unsupported(error.reason, error.span)
        failure.raises = ev.would_raise(error)
        ev.inputs.layouts.guard_flags(written=set())
        failure.applies = ev.guards.predicate()
        raise failure from None
    finally:
        ev.inputs.release()


def _finish(
    ev: Evaluator, name: str, region: Region | None, returned: Callable[[Outputs], str]
) -> Specialisation:
    outputs = Outputs(ev, ev.b.finish())
    places = [
        place
        for place in ev.state.assigned
        if (isinstance(place[0], Live) or (place[0] is ev.root and place[1] not in JUMPS))
        and place not in ev.unwanted
    ]
    stores = []
    for place in places:
        with _blaming(ev, ev.binders.get(place), region):
            stores += outputs.store(place, narrow(ev, ev.state.get(place)))
    ending = [*stores, f"return {returned(outputs)}"]
    ev.inputs.guard_distinct(places)

    body, layouts = ev.b.finish(list(outputs.results)), ev.inputs.layouts
    parameters = {
        param: code for param, code in ev.inputs.parameters().items() if param in body.free
    }
    program = ir.Program(name, tuple(parameters), body)
    written = ir.written_params(program)
    with _blaming(ev, None, region):
        program = replace(program, overlaps=layouts.guard_overlaps(program, written))
        for pair, error in ev.apart:
            if pair in program.overlaps:
                raise error
        copies = layouts.realigned(program, written)
    layouts.guard_flags(written)
    arguments = [copies.get(param, code) for param, code in parameters.items()]
    source = ev.guards.source(outputs.lines(arguments, ending))
    on_device = any(type(each.value) is DeviceArray for each in layouts.inputs)
    return Specialisation(program, ev.guards.linker(source), source, on_device, ev.differentiated)


@contextmanager
def _blaming(ev: Evaluator, statement: Any, region: Region | None) -> Iterator[None]:
    """A failure after the last statement is laid at a region's statement."""
    if region is None:
        yield
        return
    with ev.within(statement or region.body[-1]):
        yield
