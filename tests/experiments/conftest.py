import pytest

from tests.experiments.running import smoke, succeed


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """The demo's folder, whose models have really learned, and what it printed. Tests must not change it."""
    out = tmp_path_factory.mktemp("demo")
    return out, succeed("demo", "--out", out)


@pytest.fixture(scope="session")
def small_run(tmp_path_factory, ct):
    """`tsrnet` on `ct` with the smoke profile. Tests must not change it."""
    out = tmp_path_factory.mktemp("small_run")
    succeed(*smoke("tsrnet", ct, out))
    return out
