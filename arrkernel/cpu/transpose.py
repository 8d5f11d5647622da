"""Transposes a small matrix through registers, for kernels whose lanes run across rows.

    call void @symbol(ptr %to, i64 %to_stride, ptr %from, i64 %from_stride, i64 %rows, i64 %columns)

sets to[c * to_stride + r] = from[r * from_stride + c], and touches nothing else. Strides count
elements and may be negative. The two matrices must not overlap.

The work is done in square tiles of one register a row. AVX-512 masks the tiles at the edges.
Elsewhere masks are slow, so the last tile steps back over the one before, and a matrix smaller than
a tile goes to tiles of half the size.
"""

from functools import cache

from arrkernel.cpu import engine
from arrkernel.cpu.engine import Support
from arrkernel.cpu.machine import Machine, host

_BYTES_AHEAD = 192
_PARAMETERS = "ptr %to, i64 %to_stride, ptr %from, i64 %from_stride, i64 %rows, i64 %columns"


@cache
def define(itemsize: int, machine: Machine | None = None) -> tuple[str, Support]:
    """The symbol (without "@") for items of 4 or 8 bytes, and what links a module to it.

    For a machine of another architecture there is only the declaration.
    """
    machine = machine or host()
    symbol = f"ark_transpose_{itemsize}"
    declaration = f"declare void @{symbol}({_PARAMETERS}) nounwind memory(argmem: readwrite)"
    if not host().can_run(machine):
        return symbol, Support(declaration)
    library = engine.load(source(itemsize, machine), [symbol], machine=machine).keep_forever()
    return symbol, Support(declaration, {symbol: library[symbol]})


def source(itemsize: int, machine: Machine) -> str:
    element = {4: "float", 8: "double"}[itemsize]
    symbol, size = f"ark_transpose_{itemsize}", machine.vector_bytes // itemsize
    if machine.has_avx512:
        return _function(symbol, element, size, masked=True, smaller=None)
    functions = []
    while size:
        smaller = f"tiles_of_{size // 2}" if size > 1 else None
        functions.append(_function(symbol, element, size, masked=False, smaller=smaller))
        symbol, size = str(smaller), size // 2
    return "\n".join(functions)


def _function(symbol: str, element: str, size: int, masked: bool, smaller: str | None) -> str:
    # Where tiles step back, their corner is at most `size` from the end.
    reach = 1 if masked else size
    return f"""
define void @{symbol}({_PARAMETERS}) nounwind {{
entry:
  %last_row = sub i64 %rows, {reach}
  %last_column = sub i64 %columns, {reach}
  %either = or i64 %last_row, %last_column
  %too_small = icmp slt i64 %either, 0
  br i1 %too_small, label %small, label %band
small:
  {f"tail call void @{smaller}({_PARAMETERS})" if smaller else ""}
  ret void
band:
  %band_start = phi i64 [0, %entry], [%next_band, %band_done]
  %row = call i64 @llvm.smin.i64(i64 %band_start, i64 %last_row)
  br label %tile
tile:
  %tile_start = phi i64 [0, %band], [%next_tile, %tile_done]
  %column = call i64 @llvm.smin.i64(i64 %tile_start, i64 %last_column)
  {_tile(element, size, masked)}
  br label %tile_done
tile_done:
  %next_tile = add i64 %tile_start, {size}
  %more_tiles = icmp slt i64 %next_tile, %columns
  br i1 %more_tiles, label %tile, label %band_done
band_done:
  %next_band = add i64 %band_start, {size}
  %more_bands = icmp slt i64 %next_band, %rows
  br i1 %more_bands, label %band, label %done
done:
  ret void
}}"""


def _tile(element: str, size: int, masked: bool) -> str:
    vector, mask = f"<{size} x {element}>", f"<{size} x i1>"
    lines = []
    for side, major, minor in [("from", "row", "column"), ("to", "column", "row")]:
        lines += [
            f"%{side}_offset = mul i64 %{major}, %{side}_stride",
            f"%{side}_corner = add i64 %{side}_offset, %{minor}",
            f"%{side}0 = getelementptr {element}, ptr %{side}, i64 %{side}_corner",
            f"%{minor}s_left = sub i64 %{minor}s, %{minor}",
            f"%{side}_mask = call {mask} @llvm.get.active.lane.mask.v{size}i1.i64"
            f"(i64 0, i64 %{minor}s_left)",
        ]

    def advance(side: str, line: int) -> str:
        return f"%{side}{line} = getelementptr {element}, ptr %{side}{line - 1}, i64 %{side}_stride"

    def prefetch(side: str, line: int) -> list[str]:
        """So many short streams at once defeat the hardware's prefetcher."""
        ahead = f"%{side}_ahead{line}"
        return [
            f"{ahead} = getelementptr i8, ptr %{side}{line}, i64 {_BYTES_AHEAD}",
            f"call void @llvm.prefetch(ptr {ahead}, i32 0, i32 3, i32 1)",
        ]

    # In place of a row that it lacks, a masked tile loads its first row again.
    for line in range(size):
        if line:
            lines.append(advance("from", line))
        lines += prefetch("from", line)
        if not masked:
            lines.append(f"%s0_{line} = load {vector}, ptr %from{line}, align 1")
            continue
        lines += [
            f"%has_row{line} = icmp sgt i64 %rows_left, {line}",
            f"%source{line} = select i1 %has_row{line}, ptr %from{line}, ptr %from0",
            f"%s0_{line} = call {vector} @llvm.masked.load"
            f"(ptr %source{line}, {mask} %from_mask, {vector} zeroinitializer)",
        ]

    # Each stage swaps one bit of the line's number with that bit of the lane's.
    stages = size.bit_length() - 1
    for stage in range(stages):
        bit = 1 << stage
        for line in range(size):
            pair = f"{vector} %s{stage}_{line & ~bit}, {vector} %s{stage}_{line | bit}"
            picks = [(lane & ~bit | line & bit) + size * bool(lane & bit) for lane in range(size)]
            indices = ", ".join(f"i32 {pick}" for pick in picks)
            lines.append(f"%s{stage + 1}_{line} = shufflevector {pair}, <{size} x i32> <{indices}>")

    for line in range(size):
        value = f"{vector} %s{stages}_{line}"
        if line:
            lines.append(advance("to", line))
        lines += prefetch("to", line)
        if not masked:
            lines.append(f"store {value}, ptr %to{line}, align 1")
            continue
        lines += [
            f"%has_column{line} = icmp sgt i64 %columns_left, {line}",
            f"br i1 %has_column{line}, label %store{line}, label %tile_done",
            f"store{line}:",
            f"call void @llvm.masked.store({value}, ptr %to{line}, {mask} %to_mask)",
        ]
    return "\n  ".join(lines)
