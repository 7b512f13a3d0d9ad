"""`stoker bench` and `stoker perplexity`."""

import csv
import io
import json
import re
import statistics

import numpy as np
import pytest
from cli.commands import ON_CPU, call, refusal
from scripted_model import write_scripted_model
from shape_model import write_shape_model
from shapes import Shape

TEXT = "The quick brown fox jumps over the lazy dog. " * 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("bench") / '=a,"b".gguf', "Hello there.")


def test_bench_runs_every_combination(stoker, model):
    lists = "-p 3,70 -n 4 -pg 5,2 -d 0,65 -np 1,2 -r 3 -o json"
    rows = json.loads(call(stoker, "bench", "-m", model, *ON_CPU, *lists.split())[0])
    assert [(r["n_parallel"], r["n_depth"], r["n_prompt"], r["n_gen"]) for r in rows] == [
        (streams, depth, *test)
        for streams in (1, 2)
        for depth in (0, 65)
        for test in ((3, 0), (70, 0), (0, 4), (5, 2))
    ]
    for row in rows:
        tokens = row["n_parallel"] * (row["n_prompt"] + row["n_gen"])
        speeds = row["samples_ts"]
        assert speeds == pytest.approx([tokens * 1e9 / ns for ns in row["samples_ns"]], rel=0.01)
        assert len(speeds) == 3
        assert row["avg_ts"] == pytest.approx(statistics.mean(speeds))
        assert row["stddev_ts"] == pytest.approx(statistics.stdev(speeds))


def test_bench_writes_each_format(stoker, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    command = ("bench", "-m", model.name, *ON_CPU, "-p", 2, "-n", 2, "-d", 3, "-r", 1)
    tests = [line.split("|")[-3].strip() for line in call(stoker, *command)[0].splitlines()[2:]]
    assert tests == ["pp2 @ d3", "tg2 @ d3"]
    lines = call(stoker, *command, "-o", "jsonl")[0].splitlines()
    assert [json.loads(line)["model_filename"] for line in lines] == [model.name] * 2
    rows = list(csv.DictReader(io.StringIO(call(stoker, *command, "-o", "csv")[0])))
    assert [row["n_gen"] for row in rows] == ["0", "2"]
    assert rows[0]["model_filename"] == "'" + model.name  # not a formula
    assert "context" in refusal(stoker, *command, "-p", 0, "-c", 4, status=1)


def read_predictions(path):
    """The scored tokens, and the log probabilities before each."""
    data = path.read_bytes()
    assert data[:8] == b"_logits_"
    context, vocabulary, chunks = np.frombuffer(data, "<i4", 3, 8)
    tokens = np.frombuffer(data, "<i4", chunks * context, 20).reshape(chunks, context)
    record = np.dtype([("step", "<f4"), ("low", "<f4"), ("q", "<u2", (vocabulary + 1) // 2 * 2)])
    records = np.frombuffer(data, record, offset=20 + tokens.nbytes)
    logs = records["low"][:, None] + records["step"][:, None] * records["q"][:, :vocabulary]
    return tokens[:, context // 2 + 1 :].ravel(), logs.astype(float)


@pytest.fixture(scope="module")
def random_model(tmp_path_factory):
    shape = Shape("llama", 2, 128, 256, 2, 1, 64, vocabulary=513, rope_base=1e4)
    return write_shape_model(tmp_path_factory.mktemp("random") / "model.gguf", shape, "F16")


def test_the_figures_follow_from_the_saved_predictions(stoker, random_model, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def measure(*arguments):
        return call(stoker, "perplexity", "-m", random_model, *ON_CPU, *arguments)[0]

    def figure(name, output):
        return float(re.search(name + r" *([\d.]+)", output)[1])

    (tmp_path / "text").write_text(TEXT)
    text = ("-f", tmp_path / "text", "-c", 21, "--chunks", 3)
    output = measure(*text, "--kl-divergence-base", tmp_path / "base")
    tokens, base = read_predictions(tmp_path / "base")
    assert len(tokens) == len(base) == 3 * 10
    assert np.exp(base).sum(axis=1) == pytest.approx(1, abs=1e-3)
    perplexity = np.exp(-base[np.arange(30), tokens].mean())
    assert figure("PPL =", output) == pytest.approx(perplexity, rel=1e-3)

    compare = ("--kl-divergence", "--kl-divergence-base", tmp_path / "base")
    assert "Mean    KLD:   0.00000" in measure(*compare).replace("-", " ")
    measure(*text, "--requantize", "Q4_0", "--kl-divergence-base", tmp_path / "coarse")
    coarse = read_predictions(tmp_path / "coarse")[1]
    divergence = (np.exp(base) * (base - coarse)).sum(axis=1).mean()
    assert divergence > 1e-3
    output = measure(*compare, "--requantize", "Q4_0")
    assert figure("Mean    KLD:", output) == pytest.approx(divergence, rel=0.02)


def test_perplexity_refuses_what_it_cannot_use(stoker, model, random_model, tmp_path):
    def refused(*arguments):
        return refusal(stoker, "perplexity", "-m", model, *ON_CPU, *arguments, status=1)

    text, base = tmp_path / "text", tmp_path / "base"
    text.write_text(TEXT)
    assert "one chunk needs 512" in refused("-f", text, "--kl-divergence-base", base)
    assert list(tmp_path.iterdir()) == [text]
    save = ("-f", text, "-c", 16, "--kl-divergence-base", base)
    call(stoker, "perplexity", "-m", random_model, *ON_CPU, *save)
    saved = base.read_bytes()
    assert "exists" in refused(*save)
    assert base.read_bytes() == saved
    compare = ("--kl-divergence", "--kl-divergence-base")
    assert "is for a vocabulary of" in refused(*compare, base)
    assert "was not written by" in refused(*compare, text)
    base.write_bytes(saved[:-1])
    assert "cut short" in refused(*compare, base)
    base.write_bytes(saved[:20] + b"\xff" * 4 + saved[24:])
    assert "token -1" in refused(*compare, base)
