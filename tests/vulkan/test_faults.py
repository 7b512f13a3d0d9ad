"""A missing, full or lost GPU, by way of faulty_loader.c."""

import dataclasses
import subprocess

import numpy as np
import pytest
from families.whole_model import Device, Part, decode, run_steps
from scripted_model import write_scripted_model
from server.support import CHAT, chat, user
from server_process import ServerProcess
from shape_model import write_shape_model
from shapes import SHAPES

PLAIN = ["-dev", "vulkan", "--vulkan-option", "tier=plain", "-t", "1"]


@pytest.fixture
def fault(build, lavapipe, tmp_path, monkeypatch):
    loader = lavapipe / "libvulkan.so.1"
    monkeypatch.setenv("REAL_LOADER", str(loader.resolve()))
    monkeypatch.setenv("FAULT_FILE", str(tmp_path / "fault"))
    loader.unlink()
    loader.symlink_to(build / "tests/vulkan/libfaulty_loader.so")
    return (tmp_path / "fault").write_text


@pytest.fixture
def model(tmp_path):
    return write_scripted_model(tmp_path / "model.gguf", "Hello.")


def run(stoker, model, *flags):
    command = [stoker, "run", "-m", model, "-p", "Hi", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def test_a_lost_gpu_fails_the_request_and_the_next_one_works(stoker, model, fault, tmp_path):
    with ServerProcess([stoker, "serve", "-m", model, *PLAIN], tmp_path / "log") as server:
        for name, message in (("lost", "the GPU was lost"), ("cancelled", "cancelled work")):
            assert chat(server, "Hi")["content"] == "Hello."
            assert server.request("/health").status == 200
            fault(name)
            answer = server.request(CHAT, {"messages": user("Hi")})
            assert answer.status == 500 and message in answer.text
            assert server.request("/health").status == 503
            fault("")
        assert chat(server, "Hi")["content"] == "Hello."


def test_too_little_memory_is_found_before_loading(stoker, model, fault):
    fault("full")
    done = run(stoker, model, *PLAIN)
    assert done.returncode == 1 and "kernels" not in done.stderr
    assert "too little memory on vulkan:0: the model needs" in done.stderr
    assert "what is free is 1.00 MiB" in done.stderr


def test_memory_that_others_took_meanwhile_is_named(stoker, model, fault):
    fault("taken")
    done = run(stoker, model, *PLAIN)
    assert done.returncode == 1 and "the GPU is out of memory" in done.stderr


@pytest.mark.slow
def test_a_matrix_larger_than_a_buffer_is_cut(build, fault, tmp_path):
    shape = dataclasses.replace(
        SHAPES["llama-1b"], layers=1, width=256, heads=4, kv_heads=2, ff=256, vocabulary=20000
    )
    path = tmp_path / "wide.gguf"
    write_shape_model(path, shape, "F32")
    steps, tokens = [[Part(0, 10, 10)], [decode(0)]], np.arange(11, dtype=np.int32) * 1999
    whole = run_steps(build, path, steps, Device("vulkan"), tokens)[1]
    fault("small buffers")
    np.testing.assert_allclose(
        run_steps(build, path, steps, Device("vulkan"), tokens)[1], whole, atol=1e-3 * whole.std()
    )


@pytest.mark.usefixtures("lavapipe")
def test_auto_never_takes_a_software_driver(stoker, model):
    done = run(stoker, model, "-t", "1")
    assert done.stdout == "Hello.\n" and "device: cpu" in done.stderr


@pytest.mark.usefixtures("lavapipe")
def test_without_a_driver_it_says_what_to_install(stoker, model, monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", "/nonexistent.json")
    assert "there is no Vulkan driver" in run(stoker, model, *PLAIN).stderr
    assert run(stoker, model, "-t", "1").stdout == "Hello.\n"
