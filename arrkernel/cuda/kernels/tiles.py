"""All-pairs work in tiles: matrix products, min-plus, distances, N-body, with any operator.

Such a sweep folds, for each point, over an axis whose loads many points share. A block takes a tile
of points and brings those loads into shared memory, a slice of the folded axis at a time. Each
thread keeps a smaller tile of totals in registers, so what it reads there serves several points.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from arrkernel.cuda.kernels.groups import VECTOR_BYTES, Group
from arrkernel.cuda.kernels.pairs import MOST_SLICE_BYTES, TILE_THREADS, AllPairs, Side, Tiling
from arrkernel.cuda.kernels.places import unflatten
from arrkernel.cuda.kernels.scalars import Code, Combiner, c_type
from arrkernel.cuda.kernels.sizes import ceiling
from arrkernel.cuda.kernels.statements import ThreadCode
from arrkernel.cuda.kernels.surveys import is_float32_sum
from arrkernel.cuda.kernels.teamwork import GroupCode
from arrkernel.ir import INT64, ZERO, Atom, Binder, Block, Fold, Load, Var, product

_LONGEST_PLAIN_SUM = 512
_SECTOR_STEPS = 8  # Neighbours along the folded axis that a warp fetches together.


class _Axis:
    """An axis of the tile. Thread `t`'s `n`th point is `n * threads + t` past the tile's first, so
    results are stored coalesced. In shared memory, a thread's points are neighbours instead."""

    def __init__(self, code: GroupCode, side: Side, threads: int, each: int, rank: str) -> None:
        self.side, self.threads, self.each, self.size = side, threads, each, threads * each
        self.tile, self.counter = Var(f"{side.name}_tile"), Var(side.name, INT64, (0, each))
        self.tiles = code.kernel.sizes.chunks(side.extent, self.size)
        code.kernel.sizes.limit(self.tile, self.tiles)
        self.rank = rank
        widest = max((load.array.dtype.itemsize for load in side.loads), default=4)
        self.width = min(each, VECTOR_BYTES // widest)

    def point_at(self, place: str) -> str:
        """Which point of the tile has a place in shared memory."""
        width, threads = self.width, self.threads
        if width == 1:
            return place
        beyond = f" + {place} / {threads * width} * {threads * width}" * (self.each > width)
        return f"{place} / {width} % {threads} + {place} % {width} * {threads}{beyond}"


class Tiles:
    def __init__(self, block: GroupCode, pairs: AllPairs, tiling: Tiling) -> None:
        self.block, self.pairs, self.tiling = block, pairs, tiling
        self.kernel, self.out, self.code = block.kernel, block.out, block.code
        self.thread = ThreadCode(self.kernel, "continue")
        self.inner, self.depth = pairs.row.sweep, tiling.depth
        across = tiling.across
        self.axes = [
            _Axis(block, pairs.rows, TILE_THREADS // across, tiling.rows, f"threadIdx.x / {across}")
        ]
        if pairs.columns:
            self.axes.append(
                _Axis(block, pairs.columns, across, tiling.columns, f"threadIdx.x % {across}")
            )
        # With no second axis, the threads of a row share the folded axis.
        self.sharers = 1 if pairs.columns else across
        self._dimensions = "".join(f"[{axis.each}]" for axis in self.axes)
        self.slices: dict[Load, tuple[_Axis | None, str, str]] = {}  # Shared, and on the way there.

    @property
    def count(self) -> Atom:
        return product([*self.pairs.batch.values(), *(axis.tiles for axis in self.axes)])

    def emit(self, tile: str, totals: dict[Fold, tuple[Combiner, str]]) -> None:
        """One tile, by its number. Its points join the `totals` of the outer sweep's folds."""
        out, row, batch = self.out, self.pairs.row, self.pairs.batch
        indices = [*batch, *(axis.tile for axis in self.axes)]
        unflatten(
            self.thread, indices, [*batch.values(), *(a.tiles for a in self.axes)], tile, indices
        )
        combiners = {
            fold: self.thread.combiner(fold.operator, fold.results[0]) for fold in self.inner.folds
        }
        sums = {fold: out.name(fold.results[0].name or "totals") for fold in combiners}
        later = Block((self.inner, *row.epilogue)).free.union(*(fold.free for fold in totals))
        kept = {
            b: out.name(f"{b.name or 't'}_items")
            for s in row.prologue
            for b in s.binds
            if b in later
        }
        for fold, name in sums.items():
            out.line(f"{combiners[fold].ctype} {name}{self._dimensions};")
        for binder, name in kept.items():
            out.line(f"{self.thread.type_of(binder)} {name}{self._dimensions};")
        with self._points(Block(row.prologue).free) as at:
            self.thread.block(row.prologue, kept)
            for binder, name in kept.items():
                out.line(f"{name}{at} = {self.thread.spell(binder)};")
                self.thread.rebind(binder, name + at)
            for fold, name in sums.items():
                out.line(f"{name}{at} = {combiners[fold].neutral};")
        out.gap()
        self._fold(combiners, sums, kept)
        out.gap()
        with self._points(
            later, kept, finishing=[(name, combiners[f]) for f, name in sums.items()]
        ) as at:
            for fold, name in sums.items():
                self.thread.bind_total(fold, combiners[fold], name + at)
            self.thread.block(row.epilogue, [value for fold in totals for value in fold.values])
            for fold, (combiner, total) in totals.items():
                self.thread.combine_into(total, combiner, fold.values)

    @contextmanager
    def _points(
        self,
        wanted: Iterable[Binder],
        kept: dict[Binder, str] | None = None,
        finishing: Sequence[tuple[str, Combiner]] = (),
    ) -> Iterator[str]:
        """Loops over the thread's points, which give a subscript. A point past the edge repeats the
        last one, so that the inner loop has no tests, until it is time for `finishing`."""
        with ExitStack() as loops:
            for axis in self.axes:
                name = self.out.name(axis.side.name)
                self.code.bind(axis.counter, name)
                loops.enter_context(
                    self.out.loop("int", name, "0", str(axis.each), pragma="unroll")
                )
            yield self._enter_point(set(wanted), kept or {}, finishing)

    def _enter_point(
        self,
        wanted: set[Binder],
        kept: dict[Binder, str],
        finishing: Sequence[tuple[str, Combiner]],
    ) -> str:
        at = "".join(f"[{self.code(axis.counter)}]" for axis in self.axes)
        for binder, name in kept.items():
            self.thread.rebind(binder, name + at)
        skips = []
        if finishing and self.sharers > 1:
            group = self.kernel.group(Group(self.sharers))
            for name, combiner in finishing:
                self.out.line(f"{name}{at} = reduce({group}, {name}{at}, {combiner.function});")
            skips.append(f"{group}.rank() > 0")
        for axis in self.axes:
            if finishing or axis.side.index in wanted:
                place = f"{self.code(axis.counter * axis.threads)} + {axis.rank}"
                self._define(axis, place, is_clamped=not finishing)
                skips.append(f"{self.code(axis.side.index)} >= {self.code(axis.side.extent)}")
        if finishing:
            self.out.line(f"if ({' || '.join(skips)}) continue;")
        return at

    def _define(self, axis: _Axis, place: str, is_clamped: bool = True) -> None:
        self._index(
            axis.side.index,
            f"{self.code(axis.tile * axis.size)} + {place}",
            axis.side.extent if is_clamped else None,
        )

    def _index(self, index: Var, text: str, extent: Atom | None) -> None:
        hints = {axis.side.index: letter for axis, letter in zip(self.axes, "ij")}
        name, ctype = self.out.name(index.name or hints.get(index, "k")), self.code.type_of(index)
        if extent is not None:
            text = f"minimum<{ctype}>({text}, {self.code(extent - 1)})"
        self.out.line(f"const {ctype} {name} = {text};")
        self.code.bind(index, name)

    # The folded axis

    def _fold(
        self, combiners: dict[Fold, Combiner], sums: dict[Fold, str], kept: dict[Binder, str]
    ) -> None:
        out, (index,), (extent,) = self.out, self.inner.indices, self.inner.extents
        self._declare_slices()
        self.kernel.static_shared += MOST_SLICE_BYTES
        ctype, end = self.code.type_of(index), self.code(extent)
        fetch, start = out.name("fetch"), out.name("start")
        with out.scope(f"const auto {fetch} = [&]({ctype} {start})", "};"):
            self._each_element(start)
        out.line(f"if ({end} > 0) " * (extent.interval[0] <= 0) + f"{fetch}(0);")
        with out.loop(ctype, start, "0", end.text, str(self.depth)):
            self._each_element(None)
            out.line(f"{self.block.name}.sync();")
            following = f"{start} + {self.depth}"
            out.line(f"if ({following} < {end}) {fetch}({following});  // It comes meanwhile.")
            with self._summed_apart(sums) as targets:
                self._steps(start, combiners, targets, kept)
            out.line(f"{self.block.name}.sync();")

    @contextmanager
    def _summed_apart(self, sums: dict[Fold, str]) -> Iterator[dict[Fold, str]]:
        """Long float32 sums add up each slice apart, which keeps their error small."""
        length = self.kernel.sizes.estimate(self.inner.extents[0]) // self.sharers
        is_worthwhile = length > _LONGEST_PLAIN_SUM and self.tiling.rows * self.tiling.columns <= 16
        parts = {
            fold: self.out.name(f"slice_{name}")
            for fold, name in sums.items()
            if is_worthwhile and is_float32_sum(fold)
        }
        for name in parts.values():
            self.out.line(f"float {name}{self._dimensions} = {{}};")
        yield sums | parts
        if parts:
            with self._points(()) as at:
                for fold, name in parts.items():
                    self.out.line(f"{sums[fold]}{at} += {name}{at};")

    def _steps(
        self,
        start: str,
        combiners: dict[Fold, Combiner],
        sums: dict[Fold, str],
        kept: dict[Binder, str],
    ) -> None:
        out, (index,), (extent,) = self.out, self.inner.indices, self.inner.extents
        ctype, step, steps = self.code.type_of(index), out.name("step"), str(self.depth)
        if extent.variables or extent.interval[0] % self.depth:
            left, steps = f"{self.code(extent)} - {start}", out.name("steps")
            out.line(f"const int {steps} = minimum<{ctype}>({self.depth}, {left});")
        first = f"threadIdx.x % {self.sharers}" if self.sharers > 1 else "0"
        pragma = f"unroll {self.tiling.unrolling}"
        with out.loop("int", step, first, steps, str(self.sharers), pragma):
            self.code.codes[index] = Code(f"({start} + {step})", is_narrow=ctype == "int")
            self._read_slices(step)
            body = self.inner.body.body
            direct = Block(tuple(s for s in body if s not in self.slices)).free
            with self._points(direct.union(*(fold.free for fold in sums)), kept) as at:
                self.thread.block(body, [value for fold in sums for value in fold.values])
                for fold, name in sums.items():
                    self.thread.combine_into(name + at, combiners[fold], fold.values)

    def _declare_slices(self) -> None:
        owners = [(load, axis) for axis in self.axes for load in axis.side.loads]
        for load, axis in [*owners, *((load, None) for load in self.pairs.common)]:
            ctype, stem = c_type(load.array.dtype), load.array.name or "a"
            shared, passing = self.out.name(f"{stem}_slice"), self.out.name(f"{stem}_next")
            padded = f"[{axis.size + VECTOR_BYTES // load.array.dtype.itemsize}]" if axis else ""
            self.out.line(f"__shared__ __align__(16) {ctype} {shared}[{self.depth}]{padded};")
            self.out.line(f"{ctype} {passing}[{self._turns(axis)}];")
            self.slices[load] = axis, shared, passing

    def _turns(self, axis: _Axis | None) -> int:
        return ceiling(self.depth * (axis.size if axis else 1), TILE_THREADS)

    def _each_element(self, start: str | None) -> None:
        """Fetch the slices at `start` into registers, or with none, put those in shared memory."""
        out, (index,), (extent,) = self.out, self.inner.indices, self.inner.extents
        alike: dict[tuple[_Axis | None, bool], list[Load]] = {}
        for load, (axis, _, _) in self.slices.items():
            offset, guess = load.array.offset(load.indices), self.kernel.sizes.guess
            steps = [
                abs(guess(offset.coefficient(v)))
                for v in (index, axis.side.index if axis else index)
            ]
            alike.setdefault((axis, steps[0] < steps[1]), []).append(load)
        for (axis, is_along_depth), loads in alike.items():
            turn = out.name("turn")
            with out.loop("int", turn, "0", str(self._turns(axis)), pragma="unroll"):
                element, step, place = out.name("element"), out.name("step"), out.name("place")
                size = axis.size if axis else 1
                out.line(f"const int {element} = {turn} * {TILE_THREADS} + threadIdx.x;")
                if self.depth * size % TILE_THREADS:
                    out.line(f"if ({element} >= {self.depth * size}) continue;")
                if axis is None:
                    step = element
                elif is_along_depth:
                    near = _SECTOR_STEPS
                    depth = f"{element} % {near} + {element} / {near * size} * {near}"
                    out.line(f"const int {step} = {depth}, {place} = {element} / {near} % {size};")
                else:
                    out.line(
                        f"const int {step} = {element} / {size}, {place} = {element} % {size};"
                    )
                if start:
                    self._index(index, f"{start} + {step}", extent)
                    if axis:
                        self._define(axis, axis.point_at(place))
                for load in loads:
                    _, shared, passing = self.slices[load]
                    out.span = load.span or self.inner.span
                    if start:
                        out.line(
                            f"{passing}[{turn}] = {self.kernel.element(load.array, load.indices)};"
                        )
                    else:
                        out.line(
                            f"{shared}[{step}]{f'[{place}]' * bool(axis)} = {passing}[{turn}];"
                        )

    def _read_slices(self, step: str) -> None:
        for load, (axis, shared, _) in self.slices.items():
            name = self.out.name(f"{load.array.name or 'a'}_items")
            ctype = c_type(load.array.dtype)
            self.kernel.registers[load] = name, axis.counter if axis else ZERO, False
            if axis is None:
                self.out.line(f"const {ctype} {name}[] = {{{shared}[{step}]}};")
                continue
            self.out.line(f"{ctype} {name}[{axis.each}];")
            for first in range(0, axis.each, axis.width):
                place = f"{axis.rank} * {axis.width}" + f" + {first * axis.threads}" * bool(first)
                self.out.line(f"load<{axis.width}>(&{name}[{first}], &{shared}[{step}][{place}]);")
