"""Every family agrees with transformers, however its rows are cut into steps."""

import pytest
from families.tiny_models import TINY_MODELS
from families.whole_model import check_family


@pytest.mark.parametrize("name", TINY_MODELS)
def test_interpreter_agrees_with_transformers(build, tmp_path, name):
    check_family(build, name, tmp_path)
