"""Groups of threads, and how the points of a sweep are laid out over one."""

from dataclasses import dataclass

WARP = 32
VECTOR_BYTES = 16
SECTOR_BYTES = 32


@dataclass(frozen=True)
class Group:
    """`size` threads that are `stride` apart. Its *team* is the `stride` groups that interleave:
    they work on neighbouring columns, in step. A team is at most a warp, or else a whole block."""

    size: int
    stride: int = 1

    @property
    def threads(self) -> int:
        return self.size * self.stride

    @property
    def lanes(self) -> int:
        """How many of the group's threads are in one warp."""
        return min(self.size, WARP // self.stride)

    @property
    def warps(self) -> int:
        return self.size // self.lanes

    @property
    def c_type(self) -> str:
        return f"Group<{self.size}>" if self.stride == 1 else f"Group<{self.size}, {self.stride}>"


THREAD = Group(1)


@dataclass(frozen=True)
class Layout:
    """A thread has `vectors` vectors of `width` neighbouring points each. A warp's vectors lie in
    stripes, so each of its accesses is coalesced. If `is_whole`, one chunk covers the sweep.

    With `across`, a chunk is a rectangle instead, that many threads wide, and a thread's vectors
    lie one below another. Its columns are then the same for all of them.
    """

    group: Group
    vectors: int
    width: int
    is_whole: bool = False
    across: int = 0

    @property
    def items(self) -> int:
        return self.vectors * self.width

    @property
    def chunk(self) -> int:
        return self.group.size * self.items

    @property
    def down(self) -> int:
        """How many threads high a rectangle is."""
        return self.group.size // self.across
