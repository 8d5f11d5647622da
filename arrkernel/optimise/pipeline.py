"""The order of the passes. Each result is kept, so that the notebook can step through them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from arrkernel.ir import Check, Loop, Program, check_program, walk
from arrkernel.optimise.borders import split_borders
from arrkernel.optimise.contract import contract
from arrkernel.optimise.cost import Machine
from arrkernel.optimise.dead_code import remove_dead_code
from arrkernel.optimise.decisions import Decision
from arrkernel.optimise.distribute import distribute
from arrkernel.optimise.fuse import merge_sweeps
from arrkernel.optimise.hoist import hoist_invariants
from arrkernel.optimise.inline import inline_producers
from arrkernel.optimise.interchange import interchange_loops
from arrkernel.optimise.last_values import peel_last_trips, recompute_last_scalars
from arrkernel.optimise.nests import collapse_axes, flatten_nests
from arrkernel.optimise.parallelise import parallelise_loops
from arrkernel.optimise.recurrences import carry_recurrences
from arrkernel.optimise.simplify import simplify
from arrkernel.optimise.swap import swap_buffers
from arrkernel.optimise.unroll import unroll_tiny_sweeps

_MOST_ROUNDS = 8


@dataclass
class Optimised:
    stages: dict[str, Program]  # By pass name, in order. A pass that changes nothing is left out.
    decisions: list[Decision] = field(default_factory=list)

    @property
    def program(self) -> Program:
        return next(reversed(self.stages.values()))


def optimise(
    program: Program,
    fuse: bool = True,
    verify: bool = False,
    threads: int | None = None,
) -> Optimised:
    """Optimise for a CPU with so many `threads`, or else for a GPU. With `verify`, the checker
    runs on the input and after every pass."""
    machine = Machine(threads)
    result = Optimised({})
    decisions = result.decisions

    def run(name: str, step: Callable[[Program], Program], tidy: bool = False) -> None:
        nonlocal program
        before, program = program, step(program)
        if program is not before:
            program = result.stages[name] = simplify(program) if tidy else program
            if verify:
                check_program(program)

    if verify:
        check_program(program)
    run("simplify", simplify)
    kinds = {type(s) for s in walk(program.body)}
    if kinds & {Check, Loop}:
        run("hoist checks", hoist_invariants, tidy=True)
    if Loop in kinds:
        run("last values", _settle_last_values)
        run("loops to sweeps", lambda p: parallelise_loops(p, machine.rows_to_fill), tidy=True)
        run("flatten loop nests", flatten_nests)
    if fuse:
        run("unroll", unroll_tiny_sweeps)
        run("inline", lambda p: inline_producers(p, machine.is_gpu, decisions))
        run("swap buffers", lambda p: swap_buffers(p, decisions), tidy=True)
        run("fuse", lambda p: _fuse(p, decisions))
        run("distribute", lambda p: distribute(p, machine, decisions), tidy=True)
    if Loop in kinds and fuse:
        run("interchange", lambda p: _interchange(p, machine.is_gpu, decisions))
    if Loop in kinds:
        run("carry recurrences", carry_recurrences, tidy=True)
    run("flatten", lambda p: collapse_axes(flatten_nests(p), machine))
    if not machine.is_gpu:
        run("split borders", split_borders, tidy=True)
    run("hoist", lambda p: _without_leftovers(p, hoist_invariants(p)))
    result.decisions = list(dict.fromkeys(decisions))
    return result


def _without_leftovers(before: Program, after: Program) -> Program:
    return before if after is before else remove_dead_code(after)


def _settle_last_values(program: Program) -> Program:
    for step in (recompute_last_scalars, peel_last_trips, peel_last_trips):
        changed = step(program)
        program = program if changed is program else simplify(changed)
    return program


def _interchange(program: Program, on_gpu: bool, decisions: list[Decision]) -> Program:
    moved = interchange_loops(program, on_gpu, decisions)
    return program if moved is program else _fuse(simplify(moved), decisions)


def _fuse(program: Program, decisions: list[Decision]) -> Program:
    for _ in range(_MOST_ROUNDS):
        merged = merge_sweeps(contract(program), decisions)
        if merged is program:
            break
        program = unroll_tiny_sweeps(simplify(merged))
    return program
