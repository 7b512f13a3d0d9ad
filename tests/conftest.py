"""Options and fixtures that all the Python tests share."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def pytest_addoption(parser):
    parser.addoption("--build", default=str(ROOT / "build"), help="the Meson build to test")
    parser.addoption("--all", action="store_true", help="also the whole matrices and long runs")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session")
def build(pytestconfig):
    return Path(pytestconfig.getoption("--build")).resolve()


@pytest.fixture(scope="session")
def stoker(build):
    return build / "stoker"


@pytest.fixture(scope="session")
def outside_data():
    """Vocabularies and chat templates that belong to others, kept beside the checkout."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"no outside test data in {folder}")
    return folder
