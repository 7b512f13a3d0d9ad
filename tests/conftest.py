"""Options and fixtures that all the Python tests share."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def pytest_addoption(parser):
    parser.addoption("--build", default=str(ROOT / "build"), help="the Meson build to test")
    parser.addoption("--all", action="store_true", help="also the whole matrices and long runs")


def is_sanitized(config):
    options = Path(config.getoption("--build")) / "meson-info" / "intro-buildoptions.json"
    return options.exists() and any(
        option["name"] == "b_sanitize" and "address" in option["value"]
        for option in json.loads(options.read_text())
    )


def pytest_collection_modifyitems(config, items):
    unwanted = {"slow": not config.getoption("--all"), "unsanitized": is_sanitized(config)}
    dropped = [i for i in items if any(unwanted.get(mark.name) for mark in i.iter_markers())]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]


@pytest.fixture(scope="session", autouse=True)
def shared_cache_home(tmp_path_factory):
    """Keeps what longer-lived fixtures start out of the user's own cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    """Each test starts with nothing cached on disk."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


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
