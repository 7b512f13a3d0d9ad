"""One binary serves every x86-64 processor."""

import platform
import shutil
import subprocess

import pytest
from scripted_model import write_scripted_model


@pytest.mark.unsanitized
@pytest.mark.parametrize(("processor", "kernels"), [("Nehalem", "generic"), ("Haswell", "avx2")])
def test_an_older_processor_runs_and_names_its_kernels(stoker, tmp_path, processor, kernels):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-x86_64 on an x86-64 machine")
    program = ["qemu-x86_64", "-cpu", processor, stoker]
    floats = write_scripted_model(tmp_path / "f32.gguf", "It runs here.")
    quantized = tmp_path / "q8_0.gguf"
    subprocess.run([*program, "quantize", floats, quantized, "Q8_0"], check=True, timeout=300)
    for model in (floats, quantized):
        command = [*program, "run", "-m", model, "--device", "cpu", "-t", "1", "-p", "Does it?"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert (result.returncode, result.stdout.strip()) == (0, "It runs here."), result.stderr
        assert f" {kernels}" in result.stderr
