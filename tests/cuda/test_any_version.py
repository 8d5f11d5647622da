"""The cost model only affects speed: whole cells are right in whatever versions are drawn."""

import random
from pathlib import Path

import pytest

from arrkernel.cuda import generate
from arrkernel.cuda.kernels import versions
from arrkernel.runtime.offload import partition
from tests.cases.runner import cases_in, check_case
from tests.cuda.harness import TINY
from tests.fuzz.differential import campaign, compare

FILES = Path(__file__).parents[1] / "cases" / "combinators.txt", Path(__file__).parent / "cells.txt"
CASES = [case for path in FILES for case in cases_in(path)]


@pytest.fixture
def draw_versions(monkeypatch, simulate):
    """Each kind of version is as likely as any other, and even small sweeps get a grid."""

    def install(seed):
        draw = random.Random(seed)

        def choose(job, sweep):
            kinds = {}
            for version in versions.candidates(job, sweep):
                kind = version.is_split, version.group.stride > 1, version.tiling is None
                kinds.setdefault(kind, []).append(version)
            return draw.choice(draw.choice(list(kinds.values())))

        simulate(TINY, draw.randrange(1000))
        monkeypatch.setattr(versions, "cheapest", choose)
        monkeypatch.setattr(generate, "_ONE_BLOCK_POINTS", 0)
        monkeypatch.setattr(partition, "EPILOGUE_POINTS", 8)

    return install


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_cases(draw_versions, case):
    draw_versions(case.name)
    check_case(case, "sim")


def test_generated_cells(draw_versions):
    draw_versions(0)
    assert campaign(lambda cell: compare(cell, "sim"), 30, number=2)["compiled_whole"] > 15
