"""Every case of every file in this folder, on every target. `runner.py` describes the format."""

import sys
from pathlib import Path

import pytest

from tests.cases.runner import cases_in, check_case

CASES = [
    pytest.param(case, id=f"{path.stem}:{case.name}")
    for path in sorted(Path(__file__).parent.glob("*.txt"))
    if path.stem != "recent" or sys.version_info >= (3, 15)
    for case in cases_in(path)
]


@pytest.mark.parametrize("case", CASES)
def test_case(case, target):
    check_case(case, target)
