"""The two transformations, from a block to code in a builder's open block.

The block's `inputs` are among its free variables, and its results are the outputs. It may write to
its inputs without effect. Its writes to any other array from outside happen once, as they would.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from arrkernel.autodiff.accumulators import settle_shadows
from arrkernel.autodiff.activity import Activity
from arrkernel.autodiff.checkpoints import Checkpoints, Guess
from arrkernel.autodiff.emit import alloc_like, copy_into, copy_of, derived_name, or_zero, zero
from arrkernel.autodiff.forward import Forward
from arrkernel.autodiff.nests import writes
from arrkernel.autodiff.normalise import normalise
from arrkernel.autodiff.pieces import choices_in
from arrkernel.autodiff.pointers import without_pointers
from arrkernel.autodiff.prune import prune
from arrkernel.autodiff.reverse import Ledger, Reversal
from arrkernel.autodiff.slopes import are_guards_dear, check_no_nans
from arrkernel.autodiff.snapshots import live_in_tapes
from arrkernel.ir import Array, Binder, Block, Builder, Rewriter, Value, inline
from arrkernel.library.memory import points


def _always(claim: str) -> str:
    return claim


def _guess_no_guards(block: Block, guess: Guess) -> str | None:
    return guess("no zero derivative meets a NaN") if are_guards_dear(block) else None


def evaluate(b: Builder, block: Block, inputs: Sequence[Binder]) -> Block:
    """The same block, but one that only loads from its inputs."""
    block, outer = _self_contained(b, block, inputs)

    def build() -> Sequence[Value]:
        values, count = inline(b, block, {}), len(block.results) - len(outer)
        _write_back(b, outer, values[count:])
        return values[:count]

    return b.block(build)


def push_forward(
    b: Builder, block: Block, tangents: Mapping[Binder, Value], guess: Guess = _always
) -> Block:
    """A block whose results are the given one's, and then their tangents."""
    block, outer = _self_contained(b, block, list(tangents))
    count, key = len(block.results) - len(outer), _guess_no_guards(block, guess)

    def build() -> list[Value]:
        activity = Activity(block, tangents, block.results[:count])
        given = {binder: tangent for binder, tangent in tangents.items() if binder in activity}
        forward = Forward(b, activity, {}, given, is_guarded=key is None)
        values = forward.splice(block)
        found = [
            _dense(b, forward.tangents.get(old), new) for old, new in zip(block.results, values)
        ]
        if key:
            check_no_nans(b, found[:count], key)
        _write_back(b, outer, values[count:])
        return [*values[:count], *found[:count]]

    return prune(b.block(build))


def pull_back(
    b: Builder,
    block: Block,
    inputs: Sequence[Binder],
    seeds: Sequence[Value | None],
    guess: Guess = _always,
    private: Collection[Binder] = (),
) -> Block:
    """A block whose results are the given one's, and then the adjoints of the inputs. `seeds` has
    the adjoint of each result, or None for zero. Writes to `private` arrays have no effect."""
    block, outer = _self_contained(b, block, [*inputs, *private])

    def activity_of(block: Block) -> Activity:
        return Activity(block, inputs, [y for y, seed in zip(block.results, seeds) if seed])

    key = _guess_no_guards(block, guess)
    checkpoints = Checkpoints(normalise(b, block, activity_of(block)), guess)
    while True:
        block = checkpoints.split(b)
        ledger = Ledger(activity_of(block), key is None, choices_in(block))
        naive = prune(b.block(lambda: _reverse(b, ledger, block, inputs, seeds, outer)))  # noqa: B023
        if not checkpoints.deepen(naive, ledger.tapes):
            break
    naive = live_in_tapes(checkpoints.guarded(naive, ledger.tapes), ledger.tapes)
    settled = prune(settle_shadows(b, naive, ledger.all_shadows))
    with b.scope() as checks:
        if key:
            check_no_nans(b, settled.results[len(seeds) :], key)
    return Block((*settled.body, *checks), settled.results)


def _reverse(
    b: Builder,
    ledger: Ledger,
    block: Block,
    inputs: Sequence[Binder],
    seeds: Sequence[Value | None],
    outer: Sequence[Array],
) -> list[Value]:
    run = Reversal(b, ledger, {}, is_first_run=True)
    run.record(block)
    values = [  # Reversing puts back what was overwritten.
        copy_of(b, run.value(y)) if isinstance(y, Array) and y not in run.blank else run.value(y)
        for y in block.results
    ]
    run.open_shadows()
    run.open_shadows([x for x in inputs if isinstance(x, Array)])
    for result, seed in zip(block.results, seeds):
        if isinstance(seed, Array) and result in run.activity:
            with points(b, seed.shape, run.value(result).order) as at:
                run.add_to_shadow(result, at, b.load(seed, at))  # type: ignore[arg-type]
        elif not isinstance(seed, Array):
            run.give(result, seed)
    run.retrace()
    found = [ledger.shadows.get(x) if isinstance(x, Array) else run.take(x) for x in inputs]
    _write_back(b, outer, values[len(seeds) :])
    return [*values[: len(seeds)], *(_dense(b, d, x) for d, x in zip(found, inputs))]


def _self_contained(
    b: Builder, block: Block, inputs: Sequence[Binder]
) -> tuple[Block, list[Array]]:
    """The block without pointers, and working on copies of what it wrote outside itself. Those that
    must be written back are returned, and their copies are further results."""
    block = without_pointers(b, block, [x for x in inputs if isinstance(x, Array)])
    written = list(dict.fromkeys(a for s in block.body for a in writes(s) if a in block.free))
    outer = [array for array in written if array not in inputs]

    def build() -> list[Value]:
        rewriter = Rewriter(b, {array: copy_of(b, array) for array in written})
        return [*rewriter.splice(block), *rewriter.each(outer)]

    return (b.block(build) if written else block), outer


def _write_back(b: Builder, outer: Sequence[Array], copies: Sequence[Any]) -> None:
    for array, copy in zip(outer, copies, strict=True):
        copy_into(b, array, copy)


def _dense(b: Builder, derivative: Any, like: Value) -> Value:
    if isinstance(like, Array):
        return derivative or alloc_like(b, like, derived_name(like), zero(like))
    return or_zero(derivative, like)
