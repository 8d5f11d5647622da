"""What `pytest --nbval` leaves out when it compares a notebook's outputs with the saved ones."""

from typing import Any

VARYING = {
    # The target is the machine's. Where a lesson rests on a count of launches, it prints that.
    r"arrgpu: \d+ launch(es)? on \w+": "arrgpu: launched",
    r"( ran as Python): .*": r"\1",
    # Whether an exercise's limit is met is compared, but not by how much.
    r"[\d,.]+ (\(at most )": r"\1",
    # Which two threads are caught first depends on the instructions that NVRTC chose.
    r"(?s)( in kernel `\w+`: ).*": r"\1",
    # A slider is saved without its description, which holds an address.
    r"(?s)^interactive\(.*": "",
}


def pytest_collectstart(collector: Any) -> None:
    if collector.path.suffix == ".ipynb":
        # The view's HTML has timings, and stderr has notices about the machine, such as of a GPU
        # with no PyCUDA. Errors are not streams, and still fail.
        collector.skip_compare += ("text/html", "stderr")
        collector.sanitize_patterns.update(VARYING)
