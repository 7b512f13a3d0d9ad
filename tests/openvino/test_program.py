"""What a user of the OpenVINO devices sees: start-up lines, the compile cache, and errors."""

import json
import os
import re
import shutil
import subprocess

import pytest

NPU = ["--device", "openvino:npu", "--openvino-property", "NPU_USE_NPUW=YES"]
NPU += ["--openvino-property", "NPUW_DEVICES=CPU"]
CPU = ["--device", "openvino:cpu"]


def run(stoker, model, *flags, env=None):
    command = [stoker, "run", "-m", model, "-p", "Hello", "-n", "8", "--temp", "0", "-t", "1"]
    return subprocess.run([*command, *flags], capture_output=True, errors="replace", env=env)


def test_compile_cache_is_used_and_rebuilt(runtime, stoker, tiny_gguf, cache_home):
    model = tiny_gguf("llama")
    first, second = run(stoker, model, *CPU), run(stoker, model, *CPU)
    assert "compiled in" in first.stderr
    assert "weights: 8.50 bits" in first.stderr
    assert "loaded from the cache" in second.stderr

    (blob,) = cache_home.glob("stoker/openvino/*/model.blob")
    contents = bytearray(blob.read_bytes())
    contents[len(contents) // 2] ^= 1
    blob.write_bytes(contents)
    third = run(stoker, model, *CPU)
    assert "is damaged, so the model is compiled again" in third.stderr
    assert [done.returncode for done in (first, second, third)] == [0, 0, 0]
    assert first.stdout == second.stdout == third.stdout


def test_npu_says_where_it_runs_and_when_the_context_is_full(runtime, stoker, tiny_gguf):
    done = run(stoker, tiny_gguf("llama"), *NPU, "-c", "64", "-n", "100", "--ignore-eos")
    assert "running on the CPU" in done.stderr
    assert "for contexts of 64;" in done.stderr
    assert re.search(r"context.* full", done.stderr)


def test_npu_names_requantize_which_reports_its_error(runtime, stoker, tiny_gguf):
    model = tiny_gguf("llama", "Q4_K_M")
    refused = run(stoker, model, *NPU, "-c", "64")
    assert refused.returncode == 1
    assert "--requantize int4-g128" in refused.stderr
    done = run(stoker, model, *NPU, "-c", "64", "--requantize", "int4-g128")
    assert done.returncode == 0, done.stderr
    # Sixteen levels over a uniform spread leave about a fifteenth of it.
    assert 5 < float(re.search(r"changed the weights by ([\d.]+)%", done.stderr)[1]) < 9


@pytest.mark.parametrize("kind", ["int4-g128", "int4-channel"])
def test_requantized_model_stays_close(runtime, stoker, tiny_gguf, tmp_path, kind):
    (text := tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 4)
    command = [stoker, "perplexity", "-m", tiny_gguf("llama"), "-c", "64", "-t", "1"]
    command += ["--kl-divergence-base", tmp_path / "base"]
    subprocess.run([*command, "-f", text, "--device", "cpu"], check=True, capture_output=True)
    command += ["--kl-divergence", *CPU, "--requantize", kind]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert 0.001 < float(re.search(r"Mean +KLD: +([\d.]+)", report)[1]) < 0.3


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "openvino:gpu.9"], "no device openvino:gpu.9 .* OpenCL driver"),
        ([*CPU, "--openvino-property", "NO_SUCH=1"], "OpenVINO could not compile .*NO_SUCH"),
        ([*CPU, "--openvino-property", "plain"], "KEY=VALUE"),
        ([*CPU, "-ctk", "q4_0"], "no cache of type q4_0"),
    ],
)
def test_refusals(runtime, stoker, tiny_gguf, flags, words):
    done = run(stoker, tiny_gguf("llama"), *flags)
    assert done.returncode in (1, 2)
    assert re.search(words, done.stderr), done.stderr
    assert not done.stdout


def test_missing_and_old_runtimes(build, stoker, tiny_gguf, tmp_path):
    """The copy of the program does not see the runtime beside its build."""
    program = shutil.copy(stoker, tmp_path)
    bare = {key: text for key, text in os.environ.items() if key.endswith(("_OPTIONS", "_HOME"))}
    listed = subprocess.run([program, "devices", "--json"], capture_output=True, env=bare).stdout
    if any(found["name"] == "openvino:cpu" for found in json.loads(listed)):
        pytest.skip("OpenVINO is installed for the whole system")
    missing = run(program, tiny_gguf("llama"), *CPU, env=bare)
    assert re.search("not installed.*pip install openvino", missing.stderr)
    old_place = {"LD_LIBRARY_PATH": str(build / "tests/openvino")}
    old = run(program, tiny_gguf("llama"), *CPU, env=bare | old_place)
    assert re.search("2025.3.0.* too old: install OpenVINO 2026.4", old.stderr)
    assert missing.returncode == old.returncode == 1
