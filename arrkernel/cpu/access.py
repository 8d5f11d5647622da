"""Loads, stores and histogram updates, each by the cheapest means that its addresses allow.

the same in all lanes    a scalar access
next to each other       one vector access, reversed if they descend
a few elements apart     several vector accesses, and shuffles
the ranks of a filter    the active lanes, packed
computed from the index  one vector access if they turn out to be consecutive
anything else            a gather or a scatter; without AVX-512, scalar accesses
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from arrkernel import ir
from arrkernel.cpu import vectors
from arrkernel.cpu.code import BITS, NULL, Cell, Code, Value, constant, constants, element_of
from arrkernel.cpu.context import SCALAR, Context
from arrkernel.cpu.costs import likely
from arrkernel.cpu.folds import fold_lanes
from arrkernel.cpu.staging import LONGEST_SHUFFLED_STEP
from arrkernel.cpu.uniformity import Pattern, pattern_of
from arrkernel.ir.algebra import fits

_BYTES_AHEAD = 2048
_QUEUE_BYTES = 2048


class Place:
    """The element of one array that each lane names."""

    def __init__(self, context: Context, array: ir.Array, offset: ir.Atom) -> None:
        self.context, self.code, self.gang = context, context.code, context.gang
        self.array, self.offset, self.lanes = array, offset, context.gang.lanes
        self.element = "i8" if array.dtype == ir.BOOL else element_of(array.dtype)
        pointer = context.pointers[array]
        if self.lanes == 1:
            self.pattern = Pattern(offset, ir.ZERO, ir.ZERO)
        else:
            self.pattern = pattern_of(offset, self.gang.var, context.is_varying)
        self.is_private = pointer.lanes > 1 and self.lanes > 1
        if self.is_private:
            start, stride, irregular = (part * pointer.lanes for part in self.pattern)
            self.pattern = Pattern(start, stride + 1, irregular)
        self.step = self.pattern.step
        self.field: int | None = None  # Its position in a record, all of which may be read.
        start_value = context.atom(self.pattern.start, at_first_lane=True)
        self.start = self.code.offset(pointer.address, self.element, start_value)

    def distances(self) -> Value:
        """How many elements past `start` each lane's is."""
        code, (_, stride, irregular) = self.code, self.pattern
        steps = code.mul(vectors.iota(self.lanes), self.context.atom(stride))
        found = code.add(steps, self.context.atom(irregular))
        is_short = stride == 0 and fits(irregular.interval, ir.INT32)
        return code.resize(found, "i32") if is_short else found

    def _addresses(self) -> Iterator[Value]:
        """Each lane's address as a scalar, which is quicker than one taken from a vector."""
        code, (_, stride, irregular) = self.code, self.pattern
        spilled = _Spilled(code, self.distances()) if irregular != 0 else None
        for lane in range(self.lanes):
            distance = spilled.lane(constant(lane)) if spilled else self.context.atom(stride * lane)
            yield code.offset(self.start, self.element, distance)

    def read(self) -> Value:
        self._read_ahead()
        value = self._read()
        return self.code.compare("ne", value, 0) if self.array.dtype == ir.BOOL else value

    def _read_ahead(self) -> None:
        """The hardware's prefetcher falls behind a busy loop, and ignores masked accesses."""
        size, step = self.array.dtype.itemsize, self.step or 0
        is_large = likely(self.array.size) * size >= self.context.tuning.stream_bytes // 4
        nest = self.context.nest
        is_seen_to = self.is_private or self.array in self.context.prefetched
        is_seen_to |= nest is not None and (self.array, self.offset) in nest.trailing
        if is_large and 0 < step <= LONGEST_SHUFFLED_STEP and not is_seen_to and self._runs_on():
            for line in range(0, self.lanes * step * size, 64):
                address = self.code.offset(self.start, "i8", _BYTES_AHEAD + line)
                self.code.once(f"call void @llvm.prefetch({address}, i32 0, i32 3, i32 1)")

    def _runs_on(self) -> bool:
        """Whether what follows a row is likely to be wanted. In a triangle it is not."""
        last = self.context.last_points.get(self.gang.var) if self.gang.var else None
        sizes = {var for size in self.array.shape for var in size.variables}
        return last is None or len(self.array.shape) < 2 or sizes.issuperset(last.variables)

    def _read(self) -> Value:
        code, step, mask = self.code, self.step, self.gang.mask
        if step == 0:
            return self._load(self.start, 1, None)
        if step == 1 and self.is_private:
            return self._load(self.start, self.lanes, None)
        if step == 1 and self.gang.count and self.context.may_read_past(self.array, self.lanes):
            return code.select(mask, self._load(self.start, self.lanes, None), 0)
        if step == 1:
            return self._load(self.start, self.lanes, mask)
        if step == -1:
            backwards = mask and vectors.reverse(code, mask)
            return vectors.reverse(
                code, self._load(self._at(1 - self.lanes), self.lanes, backwards)
            )
        if step and self._can_shuffle():
            return self._read_spaced(step)
        if self.pattern.irregular == 0 or not self._is_from_index():
            return self._gather()
        result = code.cell(constant(0, self.element), self.lanes)
        first, is_run = self._as_run()
        for run in code.either(is_run):
            result.set(self._load(first, self.lanes, mask) if run else self._gather())
        return result.get()

    def write(self, value: Value, streams: bool = False) -> None:
        code, step, mask = self.code, self.step, self.gang.mask
        value = self.stored(value)
        if not streams:
            self._read_ahead()
        if step == 0 and value.lanes == 1:
            self.store(self.start, value, None)
            return
        value = code.broadcast(value, self.lanes)
        rank = self.context.ranks.get(self.pattern.irregular)
        if step == 1:
            is_padding = self.is_private and self.gang.count
            self.store(self.start, value, None if is_padding else mask, streams)
        elif step == -1:
            backwards = mask and vectors.reverse(code, mask)
            self.store(self._at(1 - self.lanes), vectors.reverse(code, value), backwards)
        elif rank and rank.flags == mask and self.pattern.stride == 0:
            self._write_packed(
                code.offset(self._at(1), self.element, rank.before), value, rank.flags
            )
        elif step and self._can_shuffle() and self.context.machine.has_avx512:
            self.write_interleaved([value] + [None] * (step - 1))
        elif self._goes_by_lane():
            for lane, address in enumerate(self._addresses()):
                self.store(address, vectors.lane(code, value, lane), None)
        else:
            addresses = code.offset(self.start, self.element, self.distances())
            code.call("void", "llvm.masked.scatter", value, self._aligned(addresses), self._mask())

    def write_interleaved(self, columns: Sequence[Value | None], streams: bool = False) -> None:
        """Write each lane's element and those that follow it, but for the missing columns."""
        code, lanes, step = self.code, self.lanes, len(columns)
        assert columns[0] is not None
        filled = [code.broadcast(column or columns[0], lanes) for column in columns]
        joined = vectors.concatenate(code, filled)
        for part in range(step):
            positions = range(part * lanes, (part + 1) * lanes)
            picks = [at % step * lanes + at // step for at in positions]
            mask = self._span_mask(part, step)
            if None in columns:
                present = [int(columns[at % step] is not None) for at in positions]
                mask = vectors.both(code, mask, constants(present, "i1"))
            self.store(self._at(part * lanes), vectors.shuffle(code, picks, joined), mask, streams)

    def stored(self, value: Value) -> Value:
        return self.code.resize(value, "i8") if value.element == "i1" else value

    @property
    def is_interleaved(self) -> bool:
        return self.step is not None and self.step > 1 and self._can_shuffle()

    def _can_shuffle(self) -> bool:
        is_near = self.step is not None and 1 < self.step <= LONGEST_SHUFFLED_STEP
        return is_near and (self.gang.mask is None or self.gang.count is not None)

    def _read_spaced(self, step: int) -> Value:
        """Nothing is read past the last lane's element, as the array may end there."""
        lanes, picks = self.lanes, [lane * step for lane in range(self.lanes)]
        starts = list(range(0, picks[-1] + 1, lanes))
        if self.gang.mask is None and self.field is not None:  # The fields then share their loads.
            picks = [pick + self.field for pick in picks]
            starts = [part * lanes - self.field for part in range(step)]
        elif self.gang.mask is None:
            shift = starts[-1] + lanes - 1 - picks[-1]
            picks = [pick + shift * (pick >= starts[-1]) for pick in picks]
            starts[-1] -= shift
        parts = [
            self._load(self._at(start), lanes, self._span_mask(part, step, step - 1))
            for part, start in enumerate(starts)
        ]
        return vectors.shuffle(self.code, picks, vectors.concatenate(self.code, parts))

    def _span_mask(self, part: int, step: int, short_by: int = 0) -> Value | None:
        """Which elements of one vector of the span belong to active lanes."""
        code, count = self.code, self.gang.count
        if count is None:
            return None
        end = code.resize(code.sub(code.mul(count, step), short_by + part * self.lanes), "i32")
        return code.compare("slt", vectors.iota(self.lanes, "i32"), end)

    def _write_packed(self, address: Value, value: Value, flags: Value) -> None:
        """A register at a time: LLVM's own splitting of a compression misaligns a store."""
        code, machine = self.code, self.context.machine
        lanes = min(self.lanes, machine.vector_bytes // max(self.array.dtype.itemsize, 4))
        queue = _Queue(self) if self._can_queue() else None
        for first in range(0, self.lanes, lanes):
            part = vectors.shuffle(code, range(first, first + lanes), value)
            kept = vectors.part_of_mask(code, flags, first, lanes)
            count = vectors.count_lanes(code, kept)
            packed = vectors.compress(code, part, kept, machine, self.context.module.definitions)
            if queue:
                queue.add(address, packed, count)
            else:
                filled = code.compare("slt", vectors.iota(lanes, "i32"), code.resize(count, "i32"))
                self.store(address, packed, filled)
            address = code.offset(address, self.element, count)

    def _can_queue(self) -> bool:
        """Whether the nest writes each element once, and does nothing else with the array."""
        nest = self.context.nest
        return (
            not self.context.machine.has_cheap_masks
            and nest is not None
            and self.gang.var in nest.sweep.indices
            and nest.sweep.free.issuperset(self.pattern.start.variables)
            and len(nest.touching(self.array)) == 1
        )

    def _goes_by_lane(self) -> bool:
        return self.gang.mask is None and not self.context.machine.has_avx512

    def _is_from_index(self) -> bool:
        moving = filter(self.context.is_varying, self.pattern.irregular.variables)
        return not self.is_private and self.context.from_index.issuperset(moving)

    def _as_run(self) -> tuple[Value, Value]:
        """The first lane's address, and whether the other active lanes' follow it."""
        code, distances = self.code, self.distances()
        first = vectors.lane(code, distances, 0)
        run = code.add(first, vectors.iota(self.lanes, first.element))
        strays = code.compare("ne", distances, run)
        is_run = code.negate(vectors.any_lane(code, vectors.both(code, self.gang.mask, strays)))
        return code.offset(self.start, self.element, first), is_run

    def _gather(self) -> Value:
        if self._goes_by_lane():
            parts = [self._load(address, 1, None) for address in self._addresses()]
            return vectors.assemble(self.code, parts)
        addresses = self.code.offset(self.start, self.element, self.distances())
        zeros = self.code.broadcast(constant(0, self.element), self.lanes)
        arguments = self._aligned(addresses), self._mask(), zeros
        return self.code.call(self.element, "llvm.masked.gather", *arguments, lanes=self.lanes)

    def _load(self, address: Value, lanes: int, mask: Value | None) -> Value:
        if mask is None:
            return self.code.load(address, self.element, lanes, self._notes())
        zeros = self.code.broadcast(constant(0, self.element), lanes)
        arguments = self._aligned(address), mask, zeros
        return self.code.call(self.element, "llvm.masked.load", *arguments, lanes=lanes)

    def store(
        self, address: Value, value: Value, mask: Value | None, streams: bool = False
    ) -> None:
        if mask:
            self.code.call("void", "llvm.masked.store", value, self._aligned(address), mask)
        elif streams:
            alignment = self.context.machine.vector_bytes
            self.code.store(address, value, f", align {alignment}, !nontemporal !{{i32 1}}")
        else:
            self.code.store(address, value, self._notes())

    def _at(self, distance: int) -> Value:
        return self.code.offset(self.start, self.element, distance)

    def _mask(self) -> Value:
        return self.gang.mask or self.code.broadcast(constant(True, "i1"), self.lanes)

    def _aligned(self, address: Value) -> str:
        return f"{address.type} align {self.array.dtype.itemsize} {address.name}"

    def _notes(self) -> str:
        return f", align {self.array.dtype.itemsize}" + self.context.module.alias_note(self.array)


def load(context: Context, s: ir.Load) -> Value:
    gang, array = context.gang, s.array
    place = Place(context, array, context.planner.costs.offset(s))
    if gang.mask and gang.is_whole and place.step and context.is_always_inside(s):
        place.gang = replace(gang, mask=None)
    is_record = place.is_interleaved and (array.shape[-1], array.strides[-1]) == (place.step, 1)
    if is_record and isinstance(s.indices[-1], ir.Const) and not place.is_private:
        place.field = s.indices[-1].value
    return _twisted(context, place.read(), array)


def _twisted(context: Context, value: Value, array: ir.Array) -> Value:
    """From the points' order to the lanes', or back: the middle quarters of a register swap."""
    if not context.gang.is_twisted or value.lanes == 1:
        return value
    quarter = context.machine.vector_bytes // array.dtype.itemsize // 4
    shifts = [0, quarter, -quarter, 0]
    picks = [lane + shifts[lane // quarter % 4] for lane in range(value.lanes)]
    return vectors.shuffle(context.code, picks, value)


class _Queue:
    """A filter's results wait on the stack, where whole vectors can be stored with no mask."""

    def __init__(self, place: Place) -> None:
        code = self.code = place.code
        self.element, self.size = place.element, place.array.dtype.itemsize
        self.buffer = code.stack(f"[{_QUEUE_BYTES + 64} x i8]", 64)
        self.held, self.end = Cell(code, "i64"), Cell(code, "ptr")  # Where what is held will end.
        code.prologue += [f"  store i64 0, {self.held.slot}", f"  store {NULL}, {self.end.slot}"]
        place.context.queues.append(self.flush)

    def add(self, address: Value, packed: Value, count: Value) -> None:
        code = self.code
        is_full = code.compare("uge", self.held.get(), _QUEUE_BYTES // self.size)
        is_apart = code.compare("ne", address, self.end.get())
        with code.when(code.binary("or", is_full, is_apart), rare=True):
            self.flush()
        held = self.held.get()
        code.store(code.offset(self.buffer, self.element, held), packed, ", align 1")
        self.end.set(code.offset(address, self.element, count))
        self.held.set(code.add(held, count))

    def flush(self) -> None:
        code = self.code
        size = code.mul(self.held.get(), self.size)
        with code.when(code.compare("ne", size, 0)):
            start = code.offset(self.end.get(), "i8", code.sub(0, size))
            code.call("void", "llvm.memcpy", start, self.buffer, size, "i1 0")
        self.held.set(0)


@dataclass
class _Record:
    """Stores to neighbouring elements, by the constant part of their offsets."""

    shared: ir.Atom
    fields: dict[int, tuple[Place, Value]] = field(default_factory=dict)


class _Update(NamedTuple):
    operator: ir.Operator
    places: Sequence[Place]
    values: Sequence[Value]


class Stores:
    """The writes of one block. Stores that together fill records, such as the two parts of complex
    numbers, wait for each other and are written as whole vectors. Histogram updates wait too, and
    then share one loop over the lanes."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.waiting: dict[ir.Array, _Record] = {}
        self.updates: list[_Update] = []

    def accumulate(self, s: ir.Accumulate) -> None:
        context, gang = self.context, self.context.gang
        places = [Place(context, array, array.offset(s.indices)) for array in s.arrays]
        values = context.atoms(s.values)
        if gang.lanes > 1 and not all(place.is_private or place.step for place in places):
            if any(place.step != 0 for place in places):
                self.updates.append(_Update(s.operator, places, values))
                return
            values = fold_lanes(context, s.operator, values, gang)
        for array in s.arrays:
            self.flush(array)
        _update(context, s.operator, places, values)

    def store(self, s: ir.Store) -> None:
        context, offset = self.context, self.context.planner.costs.offset(s)
        place = Place(context, s.array, offset)
        value = _twisted(context, context.atom(s.value), s.array)
        streams = s in context.gang.streams
        if not place.is_interleaved:
            self.flush(s.array)
            place.write(value, streams)
            return
        position = offset.terms.get((), 0)
        record = self.waiting.get(s.array)
        if record is None or record.shared != offset - position or position in record.fields:
            self.flush(s.array)
            record = self.waiting[s.array] = _Record(offset - position)
        record.fields[position] = place, value
        first = min(record.fields)
        if max(record.fields) - first >= (place.step or 0):
            del record.fields[position]
            self.flush(s.array)
            self.store(s)
        elif len(record.fields) == place.step:
            columns = [place.stored(record.fields[at][1]) for at in sorted(record.fields)]
            record.fields[first][0].write_interleaved(columns, streams)
            del self.waiting[s.array]

    def flush(self, touched: ir.Array | None = None) -> None:
        """Write what waits: all of it, or what may overlap an array."""

        def is_due(array: ir.Array) -> bool:
            return touched is None or self.context.planner.aliases.overlap(array, touched)

        for array in list(filter(is_due, self.waiting)):
            for place, value in self.waiting.pop(array).fields.values():
                place.write(value)
        if any(is_due(place.array) for update in self.updates for place in update.places):
            updates, self.updates = self.updates, []
            _update_lane_by_lane(self.context, updates)


def _update(
    context: Context, operator: ir.Operator, places: Sequence[Place], values: Sequence[Value]
) -> None:
    updated = context.apply(operator, [place.read() for place in places], values)
    for place, value in zip(places, updated):
        place.write(value)


def _update_lane_by_lane(context: Context, updates: Sequence[_Update]) -> None:
    """Lanes may name the same element, so they take turns."""
    code, gang = context.code, context.gang
    distances = {place: place.distances() for each in updates for place in each.places}
    needed = [*distances.values(), *(value for each in updates for value in each.values)]
    spilled = {value: _Spilled(code, value) for value in dict.fromkeys(needed)}

    def update(lane: Value) -> None:
        scalars = {value: stored.lane(lane) for value, stored in spilled.items()}
        with context.changed(gang=SCALAR):
            for operator, places, values in updates:
                elements = [Place(context, place.array, ir.ZERO) for place in places]
                for element, place in zip(elements, places):
                    element.start = code.offset(
                        place.start, place.element, scalars[distances[place]]
                    )
                _update(context, operator, elements, [scalars[value] for value in values])

    if gang.mask is None:
        is_hot = context.repeats * gang.lanes >= context.tuning.hot_cycles
        is_simple = all(each.operator.primitive for each in updates)
        unrolled = min(gang.lanes, 8) if is_hot and is_simple else 1
        with code.counted(0, gang.lanes, unrolled) as first:
            for lane in range(unrolled):
                update(code.add(first, lane))
    elif gang.count:
        with code.counted(0, gang.count) as at:
            update(at)
    else:
        remaining = code.cell(code.resize(vectors.bits_of(code, gang.mask), "i64"))
        with code.forever() as done:
            bits = remaining.get()
            update(code.call("i64", "llvm.cttz", bits, "i1 true"))
            rest = code.binary("and", bits, code.sub(bits, 1))
            remaining.set(rest)
            code.leave_if(code.compare("eq", rest, 0), done)


class _Spilled:
    """A value on the stack, from where lanes are quicker to fetch than from a register."""

    def __init__(self, code: Code, value: Value) -> None:
        self.code, self.value = code, value
        if value.lanes > 1:
            self.stored = code.resize(value, "i8") if BITS[value.element] == 1 else value
            self.address = code.stack(self.stored.type, 64)
            code.store(self.address, self.stored, ", align 64")

    def lane(self, position: Value) -> Value:
        code, value = self.code, self.value
        if value.lanes == 1:
            return value
        element = self.stored.element
        address = code.offset(self.address, element, position)
        found = code.assign(element, 1, f"load volatile {element}, {address}")
        return code.convert("trunc", found, value.element)
