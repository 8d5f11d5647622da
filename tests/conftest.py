"""Fixtures for every test: a disk cache of the run's own, and the targets that work here."""

import os
import shutil
import signal
import tempfile

import pytest


def pytest_addoption(parser):
    parser.addoption("--on-gpu", action="store_true", help="run only the cuda target's tests")


def pytest_collection_modifyitems(config, items):
    def is_for_cuda(item):
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        return any(isinstance(value, str) and value == "cuda" for value in values)

    if config.getoption("--on-gpu"):
        items[:] = filter(is_for_cuda, items)


def pytest_configure(config):
    os.environ.pop("ARRKERNEL_TARGET", None)
    os.environ["ARRKERNEL_VERIFY"] = "1"
    # A shell's background jobs ignore SIGINT, and then the tests of interrupts would never end.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(config, "workerinput"):  # A worker of pytest-xdist inherits the cache.
        return
    cache = os.environ["ARRKERNEL_CACHE"] = tempfile.mkdtemp(prefix="arrkernel-tests-")
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def require(target):
    """Skip where a target cannot work. CI has no GPU, but may not skip the simulator."""
    from arrkernel.errors import TargetError
    from arrkernel.runtime.targets import resolve_target

    try:
        return resolve_target(target)
    except TargetError as error:
        if target == "sim" and os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error).splitlines()[0])


def pytest_generate_tests(metafunc):
    """`target` runs a test on each target, and `device_target` on each that runs CUDA kernels.

    `cuda` is among them where a GPU works. A test's own `parametrize` takes precedence.
    """
    chosen = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    taken = {
        name.strip()
        for names in chosen
        for name in (names.split(",") if isinstance(names, str) else names)
    }
    for fixture, targets in (("target", ["cpu", "sim"]), ("device_target", ["sim"])):
        if fixture in metafunc.fixturenames and fixture not in taken:
            from arrkernel.runtime.targets import resolve_target

            gpu = ["cuda"] if resolve_target("auto") == "cuda" else []
            metafunc.parametrize(fixture, targets + gpu, indirect=True)


@pytest.fixture
def target(request):
    return require(request.param)


@pytest.fixture
def device_target(request):
    return require(request.param)
