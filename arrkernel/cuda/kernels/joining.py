"""How blocks that share a sweep get each other's results, though they cannot wait at a barrier.

The last block to arrive combines the folds of all. A scan looks back at the tiles before its own,
which are known to have started. The scratch for both is left ready for the next launch.
"""

from arrkernel.cuda.kernels.scalars import Combiner
from arrkernel.cuda.kernels.sizes import ceiling
from arrkernel.cuda.kernels.teamwork import GroupCode, Totals
from arrkernel.ir import ONE, Atom

_STATE_WORD = "unsigned long long"


class Crew:
    """The blocks that share one sweep: the whole grid, or those of one row if rows are split.

    In C, this block is `number` of the grid, and `part` of the `count` in crew number `row`.
    """

    def __init__(self, block: GroupCode) -> None:
        self.block, self.kernel, self.out = block, block.kernel, block.out
        self.crews: Atom = ONE
        self.number = self.part = "blockIdx.x"
        self.count, self.row = "gridDim.x", ""

    def draw_ticket(self) -> None:
        dispenser = self.kernel.scratch("dispenser", _STATE_WORD, 8, zeroed=True)
        self.out.line(f"const Ticket ticket = take_ticket({dispenser});")
        self.number = self.part = "ticket.number"

    def split(self, crews: Atom) -> None:
        self.crews = crews
        self.count, self.row, self.part = map(self.out.name, ("parts", "row", "part"))
        count = f"gridDim.x / {self.kernel.host(crews, 'rows').within(0)}"
        self.out.line(f"const int {self.count} = {count};  // The blocks of one row.")
        self.out.line(f"const int {self.row} = {self.number} / {self.count};")
        self.out.line(f"const int {self.part} = {self.number} % {self.count};")

    def look_back(self, combiner: Combiner, tiles: Atom) -> str:
        """Declare the carry of a scan that has so many tiles a crew."""
        records = self.crews * self.kernel.sizes.compute("max", tiles, 1) * self.block.group.stride
        nbytes = records * 8 * ceiling(combiner.nbytes, 4)
        states = self.kernel.scratch("tile_states", _STATE_WORD, nbytes, zeroed=True)
        name = self.out.name("look_back")
        fields = f"{states}, ticket, (int){self.part}, {combiner.neutral}"
        self.out.line(f"LookBack<{combiner.ctype}> {name} = {{{fields}}};")
        return name

    def keep_last_tile(self) -> None:
        self.out.line(f"if ({self.part} != {self.count} - 1) return;  // It has the totals.")

    def keep_last_block(self, totals: Totals, parts: Atom, passes: int) -> None:
        """Leave only the last block of each crew to arrive, with the totals of all of them."""
        kernel, out, group = self.kernel, self.out, self.block.name
        stride = self.block.group.stride
        columns = f" * {stride}" * (stride > 1)
        slot = self.number + f"{columns} + {group}.column()" * (stride > 1)
        partials = {}
        for fold, (combiner, total) in totals.items():
            nbytes = self.crews * parts * stride * combiner.nbytes
            partials[fold] = kernel.scratch(f"{total}_partials", combiner.ctype, nbytes)
            out.line(f"if ({group}.rank() == 0) {partials[fold]}[{slot}] = {total};")
        arrivals = kernel.scratch("arrivals", "unsigned", 4 * self.crews, zeroed=True)
        counter = f"{arrivals} + {self.row}" if self.row else arrivals
        everyone = self.count + " * gridDim.y" * (passes > 1)
        out.line(f"if (!is_last_block({counter}, {everyone})) return;")
        self.block.barriers.passed()
        for fold, (combiner, total) in totals.items():
            first = partials[fold] + f" + {self.row} * {self.count}{columns}" * bool(self.row)
            operands = f"{first}, {self.count}, {combiner.function}, {combiner.typed_neutral}"
            out.statement(f"{total} = reduce_partials({group}, {operands});")
            self.block.bind_total(fold, combiner, total)
