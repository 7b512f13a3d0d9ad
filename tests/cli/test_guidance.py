"""What the program does for someone who comes from llama.cpp, or names only a folder."""

import re
import shutil

import pytest
from cli.commands import ON_CPU, call, refusal
from conftest import ROOT
from scripted_model import write_scripted_model


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve --no-mmap", "--memory sets the budget"),
        ("serve --cache-reuse=256", "--cache-reuse is llama.cpp's"),
        ("run -cnv", "stoker chat"),
        ("run -mg 1", "--device vulkan:1"),
        ("run --port 1", "an option of `stoker serve`"),
    ],
)
def test_a_flag_from_elsewhere_gets_its_equivalent(stoker, line, words):
    assert words in refusal(stoker, *line.split(), status=2)


def test_the_equivalents_name_only_options_that_exist(stoker):
    source = (ROOT / "src" / "cli" / "foreign.c").read_text()
    advice = " ".join(re.findall(r'"\},\s+(".*")\},', source))
    manual = call(stoker, "manual")[0].replace("\\-", "-")
    names = set(re.findall(r'(?<=[ "])--?[a-z][a-z-]*', advice))
    assert len(names) > 20
    assert [name for name in names if f"\\fB{name}\\fR" not in manual] == []


def test_a_folder_stands_for_its_one_model(stoker, tmp_path):
    model = write_scripted_model(tmp_path / "modèle un.gguf", "Hello.")
    for name in ("config.json", "mmproj-F16.gguf"):
        (tmp_path / name).write_text("{}")
    assert call(stoker, "run", *ON_CPU, "-m", tmp_path, "-p", "Hi")[0] == "Hello.\n"
    shutil.copy(model, tmp_path / "two.gguf")
    line = refusal(stoker, "run", "-m", tmp_path, "-p", "Hi", status=1)
    assert "2 models (modèle un.gguf, two.gguf)" in line
