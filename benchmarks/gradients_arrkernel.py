"""`ark.grad` of each objective, as it stands."""

import arrkernel as ark
from benchmarks import objectives

globals().update(
    {name: ark.grad(getattr(objectives, name), each) for name, each in objectives.ARGNUMS.items()}
)
