import subprocess

import pytest
from families.tiny_models import TINY_MODELS, write_gguf


@pytest.fixture(scope="session")
def runtime(stoker):
    listed = subprocess.run([stoker, "devices"], capture_output=True, text=True).stdout
    if "openvino:cpu" not in listed:
        pytest.skip("OpenVINO is not installed")


@pytest.fixture(scope="session")
def tiny_gguf(stoker, tmp_path_factory):
    """Makes a tiny model of a family, once for each recipe."""
    folder = tmp_path_factory.mktemp("models")

    def make(name, recipe="Q8_0"):
        path = folder / f"{name}-{recipe}.gguf"
        return path if path.exists() else write_gguf(stoker, TINY_MODELS[name], path, recipe)

    return make
