"""The code of a `RowCopy`: moving rows into, and out of, arrays whose lanes are interleaved."""

from arrkernel import ir
from arrkernel.cpu import transpose, vectors
from arrkernel.cpu.access import Place
from arrkernel.cpu.code import Value, constant
from arrkernel.cpu.context import Context
from arrkernel.cpu.staging import LONGEST_SHUFFLED_ROW, RowCopy


def copy_row(context: Context, s: RowCopy) -> None:
    code, gang, size = context.code, context.gang, s.array.dtype.itemsize
    outside, length = Place(context, s.array, s.offset), s.row.size
    if outside.step == 1 or s.stride != 1 or size < 4:
        var = ir.Var("k")
        with code.counted(0, context.atom(length)) as context.values[var]:
            places = [
                Place(context, s.array, s.offset + s.stride * var),
                Place(context, s.row, var),
            ]
            places[not s.is_back].write(places[s.is_back].read())
        return
    is_packed = length == outside.step and length.interval[1] <= LONGEST_SHUFFLED_ROW
    if not is_packed or gang.lanes * size < context.machine.vector_bytes:
        _transpose(context, s, outside)
        return
    assert gang.var is not None and gang.first is not None
    streams = s.is_back and s.offset == gang.var * length and context.should_stream(s.array)
    is_full = code.compare("eq", gang.count or gang.lanes, gang.lanes)
    if streams:  # A gang that has stepped back is not aligned.
        is_aligned = code.compare("eq", code.binary("and", gang.first, gang.lanes - 1), 0)
        is_full = code.binary("and", is_full, is_aligned)
    for shuffles in code.either(is_full):
        if shuffles:
            _shuffle_short_rows(context, s, outside, streams)
        else:
            _transpose(context, s, outside)


def _transpose(context: Context, s: RowCopy, outside: Place) -> None:
    code, gang, size = context.code, context.gang, s.array.dtype.itemsize
    length, row = context.atom(s.row.size), context.pointers[s.row].address
    lanes, spacing = constant(gang.lanes), context.atom(outside.pattern.stride)
    rows = gang.count or lanes
    symbol, support = transpose.define(size, context.machine)
    context.module.linked.append(support)
    if s.is_back:
        code.call("void", symbol, outside.start, spacing, row, lanes, length, rows)
        return
    # What idle lanes compute with does not matter, but stray subnormal numbers would be slow.
    with code.when(code.compare("ne", rows, lanes), rare=True):
        code.call("void", "llvm.memset", row, "i8 0", code.mul(length, gang.lanes * size), "i1 0")
    code.call("void", symbol, row, lanes, outside.start, spacing, rows, length)


def _shuffle_short_rows(context: Context, s: RowCopy, outside: Place, streams: bool) -> None:
    """Rows that lie end to end are moved as whole vectors, as many rows at once as lanes."""
    code, gang, element = context.code, context.gang, outside.element
    lanes, length = context.machine.vector_bytes // s.array.dtype.itemsize, s.row.size.interval[1]
    with code.counted(0, gang.lanes, lanes) as first:
        start = code.offset(outside.start, element, code.mul(first, length))
        column = code.offset(context.pointers[s.row].address, element, first)
        packed: list[Value] = [code.offset(start, element, k * lanes) for k in range(length)]
        spread = [code.offset(column, element, k * gang.lanes) for k in range(length)]
        sources, targets = (spread, packed) if s.is_back else (packed, spread)
        values = [code.load(address, element, lanes, ", align 1") for address in sources]
        for address, value in zip(targets, vectors.regroup(code, values, s.is_back)):
            outside.store(address, value, None, streams)
