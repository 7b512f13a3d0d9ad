"""Every placement on one machine gives the single device's logits, and keeps the engine's ways."""

import json
import subprocess

import numpy as np
import pytest
from families.tiny_models import TINY_MODELS, write_checkpoint
from families.whole_model import F32, HALF, SCHEDULES, Device, Part, check_file, decode, run_steps
from server_process import ServerProcess

# Dense, experts, hybrid with experts, and borrowed windowed caches.
SAMPLE = ("llama-biased", "gpt-oss", "qwen35moe", "gemma4-e2b")
FAMILIES = [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.slow) for n in TINY_MODELS]

# Long enough to be pipelined, with outputs in one piece and then in several.
LONG = [
    [Part(0, 300, 1)],
    [decode(0, 2), Part(1, 150, 3), Part(2, 170, 60)],
    [decode(0), decode(1), decode(2)],
]
LONG_TOKENS = np.arange(320, dtype=np.int32) * 7 % 94 + 33


@pytest.fixture
def checkpoint(tmp_path):
    return lambda name: write_checkpoint(TINY_MODELS[name], tmp_path / name)


def placed(name, *placement, **more):
    return Device(name, placement=placement, **more)


@pytest.mark.parametrize("name", FAMILIES)
def test_cutting_changes_no_bit(build, checkpoint, name):
    path = checkpoint(name)
    _, expected = run_steps(build, path, LONG, Device("cpu", kv="i16"), LONG_TOKENS)
    last = f"--shares={TINY_MODELS[name].config['num_hidden_layers']},1"  # only the output
    for placement in (
        ["cpu,cpu,cpu"],
        ["cpu,cpu", last],
        ["cpu,cpu", "--shares=0,1", "--experts=99"],
    ):
        _, found = run_steps(build, path, LONG, placed(*placement, kv="i16"), LONG_TOKENS)
        assert np.array_equal(found, expected), placement


@pytest.mark.parametrize("name", FAMILIES)
def test_prompts_change_devices(build, checkpoint, name):
    path, experts = checkpoint(name), TINY_MODELS[name].has_experts
    check_file(build, path, placed("reference,reference", "--prefill=reference"), F32)
    for device in (placed("cpu", "--prefill=reference"), placed("reference", "--prefill=cpu")):
        check_file(build, path, device, 2 * HALF, experts, schedules=["several sequences"])


def other_back_ends():
    """Each as the first part, as the last, around the CPU's experts, and on both sides of a
    hand-over. Every case compiles kernels, which takes lavapipe many seconds."""
    for device in ("vulkan", "openvino:cpu"):
        cases = {
            "first": [f"{device},reference"],
            "last": [device, "--layers=2"],
            "experts": [device, "--experts=99"],
            "prefill": ["cpu", f"--prefill={device}"],
            "replies": [device, "--prefill=cpu"],
        }
        usual = {} if device == "vulkan" else {"experts": "qwen35moe", "prefill": "llama-biased"}
        for title, placement in cases.items():
            for name in SAMPLE:
                if title != "experts" or TINY_MODELS[name].has_experts:
                    marks = () if usual.get(title) == name else pytest.mark.slow
                    label = f"{device}-{title}-{name}"
                    yield pytest.param(device, placement, name, marks=marks, id=label)


@pytest.mark.parametrize(("device", "placement", "name"), list(other_back_ends()))
def test_back_ends_work_together(build, stoker, checkpoint, request, device, placement, name):
    if device == "vulkan":
        request.getfixturevalue("lavapipe")
    listed = subprocess.run([stoker, "devices", "--json"], capture_output=True, check=True).stdout
    if not any(d["name"].startswith(device) and d["available"] for d in json.loads(listed)):
        pytest.skip(f"there is no device {device}")
    experts = TINY_MODELS[name].has_experts
    schedules = list(SCHEDULES)[-1:]
    kv = "" if "reference" in placement[0] else "f16"
    check_file(build, checkpoint(name), placed(*placement, kv=kv), HALF, experts, schedules)


@pytest.mark.parametrize(
    ("name", "placement"),
    [
        ("gemma3", ["cpu,cpu"]),
        ("qwen35moe", ["cpu,cpu", "", "99"]),
        ("lfm2", ["reference", "reference"]),
    ],
)
def test_reuse_batching_and_drafts_are_those_of_one_device(build, checkpoint, name, placement):
    def replies(*words):
        command = [build / "tests/engine/reuse_check", path, *words]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=900).stdout
        found = [json.loads(line) for line in output.splitlines()]
        return [(r["tokens"], r["cached"] if r["pass"] == "cached" else None) for r in found]

    path = checkpoint(name)
    assert replies(*placement) == replies(placement[0].split(",")[0])


def start(stoker, path, *flags):
    command = [stoker, "run", "-m", path, "-t", "1", "-p", "Hi", "-n", "1", *flags]
    return subprocess.run(command, capture_output=True, timeout=600, errors="replace")


@pytest.mark.parametrize(
    ("flags", "lines"),
    [
        ("-dev reference -ngl 3", ["cpu: layers 0-1;", "reference: layers 2-3 and the output;"]),
        ("-dev reference -ngl 1", ["cpu: layers 0-3;", "reference: the output;"]),
        ("-dev reference -ngl 5", ["device: reference, the"]),
        ("-dev reference,cpu -ts 1,4", ["cpu: layers 0-3;", "reference: the output;"]),
        ("-dev cpu/reference -ts 1/0", ["device: cpu, "]),
        ("-dev reference -cmoe", ["cpu: the experts of layers 0-3;"]),
        ("-dev reference -ncmoe 3 -ngl 4", ["cpu: layer 0 and the experts of layers 1-2;"]),
        ("-dev cpu -cmoe -ngl 2", ["device: cpu, "]),
        ("-dev cpu --prefill-device reference", ["reference: the prompts, with a second copy"]),
    ],
)
def test_the_plan_is_printed(stoker, checkpoint, flags, lines):
    done = start(stoker, checkpoint("qwen35moe"), *flags.split())
    assert done.returncode == 0, done.stderr
    assert [line for line in lines if line not in done.stderr] == [], done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-dev cpu,cpu -ts 1", "1 share for 2 devices"),
        ("-dev cpu,cpu -ts 1,x", "must be numbers"),
        ("-dev cpu,cpu -ts 1,-1", "must be numbers"),
        ("-dev cpu,cpu -ts 0,0", "no device"),
        ("-dev cpu,cpu,cpu,cpu", "4 devices cannot share 3 layers"),
        ("-dev cpu,", 'unknown device ""'),
        ("-dev cpu,auto", "name each"),
        ("-dev cpu --prefill-device abacus", 'unknown device "abacus"'),
        ("-dev cpu,reference -ctk i8", "reference: the reference device works in f32"),
        ("-dev cpu,reference --memory 1M", "but the budget is 1"),
    ],
)
def test_an_impossible_placement_is_refused_before_loading(stoker, checkpoint, flags, words):
    done = start(stoker, checkpoint("llama-biased"), *flags.split())
    assert done.returncode == 1 and words in done.stderr, done.stderr
    assert "kernels:" not in done.stderr


def test_one_budget_covers_all_devices(stoker, checkpoint):
    """Each copy fits it, but not both."""
    path = checkpoint("llama-biased")
    assert start(stoker, path, "-dev", "cpu", "--memory", "11M").returncode == 0
    done = start(stoker, path, "-dev", "reference", "--prefill-device", "cpu", "--memory", "11M")
    assert "too little memory on this machine" in done.stderr


@pytest.mark.parametrize("flags", ["-dev cpu,cpu", "-dev reference -cmoe --prefill-device cpu"])
def test_a_draft_model_and_the_disk_cache_serve_a_split(stoker, checkpoint, tmp_path, flags):
    path = checkpoint("qwen35moe")
    command = [stoker, "serve", "-m", path, "-t", "1", "-md", path, "-devd", "cpu", *flags.split()]
    body = {"prompt": LONG_TOKENS.tolist(), "n_predict": 24, "temperature": 0, "ignore_eos": True}
    answers = []
    for _ in range(2):
        with ServerProcess(command, tmp_path / "log") as server:
            answers.append(server.call("/completion", body))
    first, second = answers
    assert first["timings"]["cache_n"] == 0 and second["timings"]["cache_disk_n"] >= 256
    assert first["content"] == second["content"]
    assert "drafts: from earlier text and from" in server.log
