import itertools
from contextlib import ExitStack

import pytest
from scripted_model import write_scripted_model
from server_process import ServerProcess

pytest.register_assert_rewrite("server.support")


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    from server.support import SCRIPTS

    roles = {"fim_pre": "<PRE>", "fim_suf": "<SUF>", "fim_mid": "<MID>"}
    path = tmp_path_factory.mktemp("model") / "scripted.gguf"
    return write_scripted_model(path, SCRIPTS, roles=roles, context=4096)


@pytest.fixture(scope="session")
def launch(stoker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    numbers = itertools.count()

    def start(*flags):
        command = [stoker, "serve", "--device", "cpu", "-t", "1", *flags]
        return ServerProcess(command, folder / f"{next(numbers)}.log")

    return start


@pytest.fixture
def serve(launch):
    """Starts servers that last for one test, and must then stop cleanly."""
    with ExitStack() as running:
        yield lambda *flags: running.enter_context(launch(*flags))


@pytest.fixture(scope="module")
def server(launch, scripted):
    with launch("-m", scripted) as running:
        yield running
