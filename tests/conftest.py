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


@pytest.fixture
def lavapipe(build, tmp_path_factory, monkeypatch):
    """Makes Mesa's software driver the only Vulkan device, and a broken rule of Vulkan fatal.

    Returns the folder in which programs find the loader.
    """
    prefix = ROOT / "build-tools" / "lavapipe"
    if "HAVE_VULKAN" not in (build / "config.h").read_text():
        pytest.skip("this build has no Vulkan back end")
    if not prefix.is_dir():
        pytest.skip("./check has not installed lavapipe")
    libraries = tmp_path_factory.mktemp("vulkan")
    for name in ("libvulkan.so.1", "libVkLayer_khronos_validation.so"):
        (libraries / name).symlink_to(prefix / "lib" / name)
    unlisted_shapes = (
        "VUID-RuntimeSpirv-OpTypeCooperativeMatrixKHR-10163",
        "VUID-RuntimeSpirv-OpCooperativeMatrixMulAddKHR-10060",
    )
    log_and_stop = "VK_DBG_LAYER_ACTION_LOG_MSG,VK_DBG_LAYER_ACTION_BREAK"
    variables = {
        "LD_LIBRARY_PATH": libraries,
        "VK_DRIVER_FILES": next(prefix.glob("share/vulkan/icd.d/lvp_icd*.json")),
        "VK_LAYER_PATH": prefix / "share/vulkan/explicit_layer.d",
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_KHRONOS_VALIDATION_DEBUG_ACTION": log_and_stop,
        "VK_KHRONOS_VALIDATION_MESSAGE_ID_FILTER": ",".join(unlisted_shapes),
        # Compiling takes far longer than running.
        "GALLIVM_PERF": "nopt",
        "MESA_SHADER_CACHE_DIR": prefix / "compiled",
        "LP_NUM_THREADS": 1,
        "LSAN_OPTIONS": "detect_leaks=0",  # the driver keeps its compiler
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    return libraries
