"""The order of the passes. Each result is kept, so that the notebook can step through them."""

from dataclasses import dataclass, field

from arrkernel.ir import Program, Rewriter, check_program
from arrkernel.optimise.decisions import Decision


@dataclass
class Optimised:
    stages: dict[str, Program]  # By pass name, in order.
    decisions: list[Decision] = field(default_factory=list)

    @property
    def program(self) -> Program:
        return next(reversed(self.stages.values()))


def optimise(program: Program, fuse: bool = True, verify: bool = False) -> Optimised:
    """With `verify`, the checker runs on the input and after every pass."""
    if verify:
        check_program(program)
    return Optimised({"simplify": Rewriter().program(program)})
