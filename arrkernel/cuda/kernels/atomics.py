"""Updates of a histogram's bin: by a native atomic, else by compare-and-swap, else under a lock."""

from collections.abc import Sequence

from arrkernel.cuda.kernels.kernel import Kernel
from arrkernel.cuda.kernels.scalars import UNARY, Code, Combiner
from arrkernel.ir import Accumulate

_GLOBAL_LOCKS = 16384
_SHARED_LOCKS = 1024


def is_exclusive(kernel: Kernel, s: Accumulate) -> bool:
    """Whether no other thread updates the same element."""
    return all(
        index in s.indices and kernel.storage.origins.of(array) == {array}
        for array in s.arrays
        for index in kernel.contenders(array)
    )


def is_native(s: Accumulate) -> bool:
    primitive, dtype = s.operator.primitive, s.arrays[0].dtype
    if primitive in (None, "mul") or dtype.itemsize < 4:
        return False
    return dtype.kind != "f" or primitive == "add"


def update(
    kernel: Kernel, s: Accumulate, combiner: Combiner, offsets: Sequence[Code], value: str
) -> None:
    out, dtype = kernel.out, s.arrays[0].dtype
    bins = [f"{kernel.pointer(array)}[{offset}]" for array, offset in zip(s.arrays, offsets)]
    if is_exclusive(kernel, s):
        _combine(kernel, combiner, bins, value)
    elif is_native(s):
        name = str(s.operator.primitive).capitalize()
        is_unsigned_only = dtype.itemsize == 8 and dtype.kind == "i" and name not in ("Min", "Max")
        cast = "(unsigned long long*)" * is_unsigned_only
        out.statement(f"atomic{name}({cast}&{bins[0]}, {value});")
    elif len(bins) == 1:
        kernel.swaps_part_words |= dtype.itemsize < 4
        types = f"{'unsigned long long' if dtype.itemsize == 8 else 'unsigned'}, {combiner.ctype}"
        out.statement(f"compare_and_swap<{types}>(&{bins[0]}, {value}, {combiner.function});")
    else:
        is_shared = all(map(kernel.storage.is_shared, s.arrays))
        count = _SHARED_LOCKS if is_shared else _GLOBAL_LOCKS
        lock = f"&{_locks(kernel, is_shared)}[{offsets[0].within(UNARY)} & {count - 1}]"
        with out.scope(f"with_lock<{str(is_shared).lower()}>({lock}, [&]", "});"):
            _combine(kernel, combiner, bins, value)


def _combine(kernel: Kernel, combiner: Combiner, bins: Sequence[str], value: str) -> None:
    if len(bins) == 1:
        kernel.out.statement(
            f"{bins[0]} = {combiner.function}({bins[0]}, ({combiner.ctype})({value}));"
        )
        return
    name = kernel.out.name("updated")
    kernel.out.statement(
        f"const auto {name} = {combiner.function}({combiner.pack(bins)}, {value});"
    )
    for target, field in zip(bins, combiner.unpack(name)):
        kernel.out.line(f"{target} = {field};")


def _locks(kernel: Kernel, is_shared: bool) -> str:
    if is_shared not in kernel.locks:
        if is_shared:
            name = kernel.locks[True] = kernel.out.name("locks", everywhere=True)
            each = f"for (int k = threadIdx.x; k < {_SHARED_LOCKS}; k += {kernel.threads})"
            kernel.out.top += [
                f"__shared__ int {name}[{_SHARED_LOCKS}];",
                f"{each} {name}[k] = 0;",
                "__syncthreads();",
            ]
        else:
            kernel.locks[False] = kernel.scratch("locks", "int", 4 * _GLOBAL_LOCKS, zeroed=True)
    return kernel.locks[is_shared]
