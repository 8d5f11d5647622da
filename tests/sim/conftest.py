import pytest

from tests.conftest import require


@pytest.fixture(autouse=True, scope="session")
def _needs_nvrtc():
    require("sim")
