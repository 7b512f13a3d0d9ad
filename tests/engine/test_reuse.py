"""On the CPU, cold, cached and batched replies are the same to the bit, for every kind of state."""

import json
import subprocess

import pytest
from families.tiny_models import TINY_MODELS, write_checkpoint

SAMPLE = ("llama", "gemma3", "lfm2", "qwen35")  # dense, windowed, convolution, delta rule
CONVERSATIONS, OPENING, MESSAGE, LONGEST_DRAFT = 3, 150, 21, 15


@pytest.mark.parametrize(
    "name", [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.slow) for n in TINY_MODELS]
)
def test_cold_cached_and_batched_replies_agree(build, tmp_path, name):
    command = [
        build / "tests/engine/reuse_check",
        write_checkpoint(TINY_MODELS[name], tmp_path),
        "cpu",
    ]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=900).stdout
    replies = [json.loads(line) for line in output.splitlines()]
    cold, cached, batched = (
        [reply for reply in replies if reply["pass"] == kind]
        for kind in ("cold", "cached", "batched")
    )
    assert len({str(reply["tokens"]) for reply in cold}) == 3 * CONVERSATIONS
    for other in (cached, batched):
        assert [reply["tokens"] for reply in other] == [reply["tokens"] for reply in cold]

    assert {reply["cached"] for reply in cold} == {0}
    assert cached[CONVERSATIONS - 1]["cached"] >= OPENING
    assert all(reply["cached"] >= OPENING for reply in batched[CONVERSATIONS - 1 :])
    # A later turn computes its message, and the last token of the reply before it.
    for reply in cached[CONVERSATIONS:]:
        assert reply["prompt"] - reply["cached"] == MESSAGE + 1
    for reply in batched[CONVERSATIONS:]:
        assert reply["prompt"] - reply["cached"] <= MESSAGE + 1 + LONGEST_DRAFT + 1
