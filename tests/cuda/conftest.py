import pytest

from arrkernel.cuda.kernels import versions
from arrkernel.runtime import targets
from tests.conftest import require
from tests.cuda.harness import H100


@pytest.fixture(autouse=True)
def simulate(monkeypatch):
    """Gives each test a simulator of its own. Call it for one with other limits or another seed."""
    require("sim")
    from arrkernel.sim import Simulator

    def install(limits=H100, seed=0):
        simulator = Simulator(seed=seed, limits=limits)
        monkeypatch.setitem(targets._devices, "sim", simulator)
        return simulator

    install()
    return install


@pytest.fixture
def force(monkeypatch):
    """Overrules the cost model, for every sweep that holds sweeps. The test fails if none did."""
    forced = []

    def install(version):
        def choose(job, sweep):
            candidates = versions.candidates(job, sweep)
            can_tile = any(candidate.tiling for candidate in candidates)
            if len(candidates) == 1 or (version.tiling and not can_tile):
                return min(candidates, key=candidates.get)
            forced.append(sweep)
            return version

        monkeypatch.setattr(versions, "cheapest", choose)

    yield install
    assert forced
