"""The machine, and the thresholds that code generation goes by."""

from dataclasses import dataclass, field
from typing import Literal

from arrkernel.cpu import threads
from arrkernel.cpu.machine import Machine, cache_bytes, host


@dataclass(frozen=True)
class Tuning:
    """Any setting gives correct code. Tests lower the thresholds to reach every strategy."""

    machine: Machine = field(default_factory=host)
    threads: int = field(default_factory=threads.count)
    lanes: Literal["best", "none", "inner", "outer"] = "best"
    """Which axis of a nest gets the lanes: by the cost model, or the innermost or outermost."""
    hot_cycles: int = 12_000
    """Work that is worth more code: wider vectors, a separate tail, register tiles."""
    thread_cycles: int = 12_000
    """The least work that is worth another thread."""
    task_cycles: int = 200_000
    """Work beyond this much a thread is cut into further tasks, to balance the load."""
    tile_points: int = 16_384
    """The points of a threaded scan that are read twice, the second time from the cache."""
    stream_bytes: int = field(default_factory=lambda: min(cache_bytes(3), 32 << 20) * 3 // 4)
    """Outputs of this size bypass the cache."""
    stripe_bytes: int = field(default_factory=lambda: cache_bytes(2) * 5 // 8)
    """The rows on which a stencil takes several time steps at once."""
    band_rows: int = field(default_factory=lambda: 16 if cache_bytes(1) > 32 << 10 else 8)
    """The rows that are read side by side. Small caches have too few ways for more."""
    stack_bytes: int = 16_384
    """Temporaries up to this size live on the stack."""
