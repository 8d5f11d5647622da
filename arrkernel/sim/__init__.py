"""A simulated CUDA device: it runs PTX on the CPU, counts the traffic and finds the faults.

`ptx` reads the text and `assemble` turns a kernel into a table of ops, each for a whole warp. The
native `core` interprets that table, and calls the handlers of `arithmetic` for work on registers.
"""

from arrkernel.sim.faults import Party, SimulatedFault
from arrkernel.sim.launch import Completion
from arrkernel.sim.simulator import Kernel, Simulator
from arrkernel.sim.trace import Access, BlockTrace, Phase, Watch

__all__ = [
    "Access",
    "BlockTrace",
    "Completion",
    "Kernel",
    "Party",
    "Phase",
    "SimulatedFault",
    "Simulator",
    "Watch",
]
