"""A short, seeded campaign of generated cells on every target, and after every pass."""

from tests.fuzz.differential import campaign, compare, compare_after_each_pass

CELLS = {"cpu": 150, "sim": 40, "cuda": 150}


def test_generated_cells_leave_what_numpy_leaves(target):
    tally = campaign(lambda cell: compare(cell, target), CELLS[target])
    assert tally["compiled_whole"] > 0.5 * CELLS[target]


def test_every_pass_keeps_the_meaning():
    assert campaign(compare_after_each_pass, 30, number=1)["compiled_whole"] > 15
