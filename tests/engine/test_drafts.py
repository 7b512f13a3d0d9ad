"""Drafts from a second model are right where they must be, and change no token."""

import numpy as np
import pytest
from cli.commands import ON_CPU, refusal
from families.gguf_files import Contents
from families.tiny_models import TINY_MODELS, write_checkpoint, write_gguf
from scripted_model import write_scripted_model
from server_process import ServerProcess

PROMPT = [(37 * i * i + i) % 251 for i in range(250)] + [*range(50, 0, -1)]
SAMPLE = ("gemma3", "qwen35")
ATTENDING, BLOCK = "blk.3.", "blk.4."


@pytest.fixture
def complete(stoker, tmp_path):
    """Gives the tokens and timings of a reply, from a server of its own."""

    def run(model, *flags, prompt=PROMPT, **fields):
        body = {"prompt": prompt, "n_predict": 40, "temperature": 0, "ignore_eos": True}
        command = [stoker, "serve", "-m", model, *ON_CPU, *flags]
        with ServerProcess(command, tmp_path / "log") as server:
            answer = server.call("/completion", body | {"return_tokens": True} | fields)
        return answer["tokens"], answer["timings"] | {"log": server.log}

    return run


@pytest.mark.parametrize(
    "name", [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.slow) for n in TINY_MODELS]
)
def test_a_draft_model_changes_no_token(complete, tmp_path, name):
    def folder(kind):
        return write_checkpoint(TINY_MODELS[kind], tmp_path / kind)

    model = folder(name)
    sampled = {"temperature": 0.3, "seed": 1, "n_predict": 100, "prompt": PROMPT[:50]}
    plain, _ = complete(model, "--no-draft", **sampled)
    for draft in (model, folder("lfm2")):
        tokens, timings = complete(model, "-md", draft, **sampled)
        assert tokens == plain and f"from {draft}, on cpu" in timings["log"]


def test_a_draft_model_needs_the_same_vocabulary(stoker, tmp_path):
    model = write_checkpoint(TINY_MODELS["qwen35"], tmp_path / "model")
    draft = write_scripted_model(tmp_path / "draft.gguf", "Hello.")
    words = refusal(stoker, "run", "-m", model, *ON_CPU, "-md", draft, "-p", "Hi", status=1)
    assert "the draft model: its vocabulary is another" in words


def with_block(stoker, path, name, mix, embed=None):
    """A model in which only the attending layer counts, with a copy of it as the prediction block.
    `mix` is the block's matrix over a token and a hidden state. `embed` leaves no layer at all, and
    makes each token follow the one before it in the vocabulary."""
    contents = Contents.read(write_gguf(stoker, TINY_MODELS[name], path))
    tensors = contents.tensors
    table = (
        tensors["token_embd.weight"] if embed is None else embed(len(tensors["token_embd.weight"]))
    )
    table = tensors["token_embd.weight"] = table / np.sqrt((table**2).mean(axis=1, keepdims=True))
    ones = np.ones(table.shape[1])
    for key in tensors:
        writes = any(part in key for part in ("ssm_out", "ffn_down", "attn_output"))
        if writes and (embed or not key.startswith(ATTENDING)):
            tensors[key] = 0 * tensors[key]
    if embed:
        tensors |= {"output.weight": np.roll(table, 1, axis=0), "output_norm.weight": ones}
    else:
        tensors["output.weight"] = 20 * np.random.default_rng(1).normal(size=table.shape)
    block = {k.replace(ATTENDING, BLOCK): v for k, v in tensors.items() if k.startswith(ATTENDING)}
    ends = {"eh_proj": np.hstack(mix), "enorm": ones, "hnorm": ones}
    block |= {f"{BLOCK}nextn.{key}.weight": values for key, values in ends.items()}
    keys = {"block_count": 5, "nextn_predict_layers": 1}
    keys["attention.recurrent_layers"] = [True, True, True, False, False]
    return contents.changed(keys, block).write(path.with_name("with-block.gguf"))


def assert_drafts_are_right(timings):
    assert "from the model's prediction block" in timings["log"]
    assert timings["draft_n_accepted"] == timings["draft_n"] >= 3


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_the_block_attends_to_the_whole_context_also_after_a_restart(
    stoker, complete, tmp_path, name
):
    model = with_block(stoker, tmp_path / "m.gguf", name, (np.eye(64), np.zeros((64, 64))))
    plain, _ = complete(model, "--no-draft", n_predict=20)
    # Nothing repeats, so every draft is the block's.
    assert len({tuple(plain[i : i + 3]) for i in range(len(plain) - 2)}) == len(plain) - 2
    for restored in (0, len(PROMPT) - 1):
        tokens, timings = complete(model, n_predict=20)
        assert tokens == plain and timings["cache_n"] == restored
        assert_drafts_are_right(timings)


@pytest.mark.parametrize("turns", [1, 2])
def test_the_block_gets_the_hidden_state_before_its_token(stoker, complete, tmp_path, turns):
    """A token is a set of angles, and the block turns the hidden state on to the next token's."""
    angles = np.random.default_rng(1).uniform(0, np.pi, 32)
    cos, sin = np.diag(np.cos(turns * angles)), np.diag(np.sin(turns * angles))

    def embed(count):
        phases = np.outer(np.arange(count), angles)
        return np.hstack([np.cos(phases), np.sin(phases)])

    mix = np.zeros((64, 64)), np.block([[cos, -sin], [sin, cos]])
    tokens, timings = complete(
        with_block(stoker, tmp_path / "m.gguf", "qwen35", mix, embed), prompt=[5]
    )
    assert tokens == list(range(6, 46))
    if turns == 1:
        assert_drafts_are_right(timings)
    else:
        assert timings["draft_n_accepted"] == 0


def test_a_broken_block_is_left_out_with_a_warning(stoker, complete, tmp_path):
    model = with_block(stoker, tmp_path / "m.gguf", "qwen35", (np.eye(64),))
    _, timings = complete(model)
    assert "prediction block makes no drafts: the tensor blk.4.nextn.eh_proj" in timings["log"]
