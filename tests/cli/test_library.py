"""The example in docs/library.md builds against the shared library, and runs."""

import re
import subprocess

import pytest
from conftest import ROOT
from scripted_model import write_scripted_model


@pytest.mark.unsanitized
def test_the_documented_example_streams_an_answer(build, tmp_path):
    source = re.search(r"```c\n(.*?)```", (ROOT / "docs" / "library.md").read_text(), re.DOTALL)[1]
    (tmp_path / "ask.c").write_text(source)
    flags = ["-Wall", "-Werror", f"-I{ROOT}/include", f"-L{build}", f"-Wl,-rpath,{build}"]
    subprocess.run(["cc", "ask.c", *flags, "-lstoker", "-o", "ask"], cwd=tmp_path, check=True)
    model = write_scripted_model(tmp_path / "model.gguf", "Because of the air.")
    result = subprocess.run([tmp_path / "ask", model, "Why?"], capture_output=True, timeout=300)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"Because of the air.", b"")
