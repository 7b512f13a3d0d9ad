import dataclasses
import itertools
from contextlib import ExitStack

import pytest
from scripted_model import CHATML, write_scripted_model
from server_process import ServerProcess
from shape_model import write_shape_model
from shapes import SHAPES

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
def server(launch, scripted, tmp_path_factory):
    """It finds none of the prompts that other modules have left on disk."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        running = launch("-m", scripted)
    with running:
        yield running


@pytest.fixture(scope="session", params=["lfm2.5-350m", "qwen3.5-4b", "gpt-oss-20b"])
def hybrid_flags(request, tmp_path_factory):
    """A model whose state cannot rewind, under a template that drops earlier thinking."""
    folder = tmp_path_factory.mktemp("hybrid")
    shape = SHAPES[request.param]
    sizes = {"layers": 4, "width": 64, "ff": 64, "heads": 2, "kv_heads": 1, "head_size": 64}
    if shape.experts:
        sizes |= {"layers": 2, "experts": 2, "used_experts": 1, "expert_ff": 64}
    shape = dataclasses.replace(shape, **sizes, vocabulary=512, context=16384, tied=False)
    in_last_turn = (
        "message.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role')"
    )
    template = folder / "template.jinja"
    template.write_text(CHATML.replace("if message.reasoning_content", f"if {in_last_turn}"))
    model = write_shape_model(folder / "hybrid.gguf", shape, "Q8_0")
    return "-m", model, "--chat-template-file", template
