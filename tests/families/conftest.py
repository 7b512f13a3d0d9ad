import functools

import pytest
from families.gguf_files import Contents
from families.tiny_models import TINY_MODELS, write_gguf


@pytest.fixture(scope="session")
def tiny_gguf(stoker, tmp_path_factory):
    """Gives the contents of the F32 GGUF that stoker writes for a tiny model."""

    @functools.cache
    def contents(name):
        path = tmp_path_factory.mktemp(name) / "model.gguf"
        return Contents.read(write_gguf(stoker, TINY_MODELS[name], path))

    return contents
