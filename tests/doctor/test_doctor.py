"""`stoker doctor` as a user runs it."""

import json

import pytest
from cli.commands import ON_CPU, call
from scripted_model import write_scripted_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("home") / "model.gguf", "Hi", context=2**20)


def examine(stoker, *arguments, status=0):
    return json.loads(call(stoker, "doctor", "--json", *ON_CPU, *arguments, status=status)[0])


def test_it_tests_the_device_and_measures_the_model_at_depth(stoker, model):
    report = examine(stoker, "-m", model, "-d", 300)
    cpu = next(device for device in report["devices"] if device["name"] == "cpu")
    assert cpu["self_test"]["passed"] and 0 < cpu["self_test"]["difference"] < 0.05
    assert (report["model"]["tools"], report["model"]["thinking"]) == ("native", "switch")
    (placement,) = report["placements"]
    assert [speed["depth"] for speed in placement["speeds"]] == [0, 300]
    for speed in placement["speeds"]:
        assert min(speed[kind]["tokens_per_second"] for kind in ("prompt", "generation")) > 0


def test_the_largest_context_is_the_largest_that_loads(stoker, model):
    budget = ("-m", model, "--memory", "40M")
    largest = examine(stoker, *budget, "--no-speed")["placements"][0]["largest_context"]
    assert largest < 2**20
    call(stoker, "run", *ON_CPU, *budget, "-p", "Hi", "-c", largest)
    refused = call(stoker, "run", *ON_CPU, *budget, "-p", "Hi", "-c", largest + 256, status=1)
    assert "too little memory" in refused[1]


def test_people_are_told_what_the_template_lacks_and_what_does_not_fit(stoker, tmp_path):
    plain = "{% for message in messages %}{{ message.content }}{% endfor %}"
    model = write_scripted_model(tmp_path / "a.gguf", "Hi", template=plain, markers=())
    text = call(stoker, "doctor", *ON_CPU, "-m", model, "--memory", "1K", status=1)[0]
    for words in ("self-test passed", "generic form", "thinking        no\n", "too little memory"):
        assert words in text


def test_a_broken_file_still_gives_a_report_without_the_home(stoker, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "bad.gguf").write_text("Not found")
    report = examine(stoker, "-m", tmp_path / "bad.gguf", status=1)
    assert report["model"]["problem"].startswith("~/bad.gguf: ")
    assert report["system"]["memory_total"] > 0


def test_a_device_that_is_not_there_is_a_failure(stoker):
    assert "no device vulkan:9" in call(stoker, "doctor", "-dev", "vulkan:9", status=1)[1]
