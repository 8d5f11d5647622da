"""Which points of a chunk a thread has, and the loops over them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from arrkernel.cuda.kernels.groups import Layout
from arrkernel.cuda.kernels.scalars import UNARY, Code
from arrkernel.cuda.kernels.statements import ThreadCode
from arrkernel.ir import INT64, Atom, Binder, Sweep, Var, product


class Places:
    """`item` counts a thread's items, and `in_vector` is an item's place in its vector."""

    def __init__(self, thread: ThreadCode, sweep: Sweep, layout: Layout, idle: str) -> None:
        self.thread, self.out, self.code = thread, thread.out, thread.code
        self.sweep, self.layout, self.idle = sweep, layout, idle
        self.item = Var("item", INT64, (0, layout.items))
        self.in_vector = Var("item", INT64, (0, layout.width))
        self.points = product(sweep.extents)
        self.index_type = self.code.type_of(thread.kernel.sizes.bound(self.points))
        self.first = self.item_name = self._column = self._point = ""

    def chunks(self) -> Atom:
        """How many chunks cover the sweep, whose extents the host must know."""
        sizes, layout = self.thread.kernel.sizes, self.layout
        if not layout.across:
            return sizes.chunks(self.points, layout.chunk)
        rows = product(self.sweep.extents[:-1])
        return sizes.chunks(rows, layout.down * layout.vectors) * self._chunks_across()

    def _chunks_across(self) -> Atom:
        width = self.layout.across * self.layout.width
        return self.thread.kernel.sizes.chunks(self.sweep.extents[-1], width)

    def enter(self, start: str) -> None:
        layout, kernel = self.layout, self.thread.kernel
        group = kernel.group(layout.group)
        self.item_name = self.out.name("item") if layout.items > 1 else "0"
        self._count_items(self.item_name)
        if not layout.across:
            self.first = self.out.name("first")
            own = f"{group}.first<{layout.vectors}, {layout.width}>()"
            own = own if layout.items > 1 else f"{group}.rank()"
            self.out.line(f"const {self.index_type} {self.first} = {start and f'{start} + '}{own};")
            return
        self.first, self._column = self.out.name("first_row"), self.out.name("first_column")
        across = self._chunks_across()
        down, column = start, f"{group}.rank() % {layout.across}"
        if across != 1:
            count = kernel.host(across, "chunks_across")
            down, column = f"{start} / {count}", f"{start} % {count} * {layout.across} + {column}"
        row = f"{down} * {layout.down * layout.vectors} + {group}.rank() / {layout.across}"
        if layout.width > 1:
            column = f"({column}) * {layout.width}"
        if (
            busy := layout.across * layout.down
        ) < layout.group.size:  # The rest start past the end.
            column = f"{group}.rank() < {busy} ? {column} : {self.code(self.sweep.extents[-1])}"
        self.out.line(f"const {self.index_type} {self.first} = {row};")
        self.out.line(f"const {self.index_type} {self._column} = {column};")

    def leave(self) -> None:
        self.out.release(self.item_name)

    def _count_items(self, item: str) -> None:
        self.code.bind(self.item, item)
        is_plain = item == "0" or self.layout.vectors == 1
        in_vector = item if is_plain else f"{item} % {self.layout.width}"
        self.code.bind(self.in_vector, in_vector if self.layout.width > 1 else "0")

    @contextmanager
    def each(
        self,
        wanted: Iterable[Binder],
        by_vector: bool = False,
        only_first: bool = False,
        is_stoppable: bool = False,
        may_leave: bool = False,
    ) -> Iterator[None]:
        """A loop over the items, or the vectors, that are within the sweep, with the `wanted`
        indices defined. If `may_leave`, what runs in it may `continue`."""
        layout, item, wanted = self.layout, self.item_name, set(wanted)
        step = layout.width if by_vector else 1
        end = layout.width if only_first else layout.items
        if end > step:
            advance = f"{item} += {step}" if step > 1 else f"{item}++"
            scope = self.out.scope(
                f"for (int {item} = 0; {item} < {end}; {advance})", pragma="unroll"
            )
        else:
            item, scope = "0", self.out.scope(*(("do", "} while (false);") if may_leave else ("",)))
        self._count_items(item)
        vector = f"{item} / {layout.width}" if layout.width > 1 else item
        spacing = layout.down if layout.across else layout.group.lanes * layout.width
        if by_vector and spacing % step == 0:
            vector, spacing = item, spacing // step
        stripe = f" + {vector}" + f" * {spacing}" * (spacing > 1)
        stripe *= layout.vectors > 1 and not only_first
        in_vector = f" + {self.code(self.in_vector)}" * (layout.width > 1 and not by_vector)
        with scope:
            tests = self._tests(wanted, self.first + stripe, in_vector, only_first)
            tests += [f"!{self.idle}"] * bool(self.idle) + ["!stopped"] * is_stoppable
            with self.out.scope(f"if ({' && '.join(tests)})") if tests else nullcontext():
                self._define_axes(wanted, in_vector)
                yield
        self._count_items(self.item_name)

    def _tests(
        self, wanted: set[Binder], position: str, in_vector: str, only_first: bool
    ) -> list[str]:
        """Define the item's number, and give the conditions for it to be within the sweep."""
        sweep, layout = self.sweep, self.layout
        axes = len(sweep.indices) - bool(layout.across)
        count = product(sweep.extents[:axes])
        chunk = layout.down * layout.vectors if layout.across else layout.chunk
        is_exact = not count.variables and count != 0 and count.interval[0] % chunk == 0
        tests = [f"{self._column} < {self.code(sweep.extents[-1])}"] if layout.across else []
        if only_first or (is_exact and wanted.isdisjoint(sweep.indices[:axes])):
            return tests
        ctype = self.index_type
        if axes == 1:
            self._point = self.out.index_name(sweep.indices[0].name)
            self.code.codes[sweep.indices[0]] = Code(self._point, is_narrow=ctype == "int")
            if in_vector and not layout.across:
                if self.thread.kernel.sizes.divides(layout.width, count):  # One test for a vector.
                    if sweep.indices[0] in wanted:
                        self.out.line(f"const {ctype} {self._point} = {position}{in_vector};")
                    return [f"{position} < {self.code(count)}"] * (not is_exact)
                position += in_vector
        else:  # Unsigned numbers divide faster.
            self._point, ctype = self.out.name("point"), "unsigned" if ctype == "int" else ctype
        self.out.line(f"const {ctype} {self._point} = {position};")
        return [f"{self._point} < {self.code(count)}"] * (not is_exact) + tests

    def _define_axes(self, wanted: set[Binder], in_vector: str) -> None:
        indices, extents = self.sweep.indices, self.sweep.extents
        if not self.layout.across:
            if len(indices) > 1:
                unflatten(self.thread, indices, extents, self._point, wanted, in_vector)
            return
        if len(indices) > 2:
            unflatten(self.thread, indices[:-1], extents[:-1], self._point, wanted)
        if indices[-1] in wanted:
            name = self.out.name(indices[-1].name or "j")
            self.out.line(f"const {self.index_type} {name} = {self._column}{in_vector};")
            self.code.codes[indices[-1]] = Code(name, is_narrow=self.index_type == "int")


def unflatten(
    thread: ThreadCode,
    indices: Sequence[Var],
    extents: Sequence[Atom],
    point: str,
    wanted: Iterable[Binder],
    last_addend: str = "",
) -> None:
    """Define the `wanted` indices of the point that has a given number in row-major order."""
    wanted = set(wanted)
    for axis, index in enumerate(indices):
        name = thread.out.index_name(index.name)
        if index in wanted:
            step = product(extents[axis + 1 :])
            text = point + (f" / {thread.code(step).within(UNARY)}" if step != 1 else "")
            text += f" % {thread.code(extents[axis]).within(UNARY)}" if axis else ""
            text = "0" if extents[axis] == 1 else text
            text += last_addend if axis == len(indices) - 1 else ""
            thread.out.line(f"const {thread.code.type_of(index)} {name} = {text};")
            thread.code.bind(index, name)
