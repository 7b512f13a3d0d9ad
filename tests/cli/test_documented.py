"""The `stoker` commands in the README, the docs and the help's examples."""

import itertools
import re
import shlex
import shutil
import subprocess

import pytest
from cli.commands import call
from conftest import ROOT
from scripted_model import write_scripted_model
from server_process import ServerProcess

PAGES = [*ROOT.glob("README.md"), *sorted((ROOT / "docs").glob("*.md"))]

# These only have their options checked. They need the network, other hardware or another program,
# hold a placeholder, or measure for long.
CANNOT_RUN = re.compile(
    r"-hf |\bpull |\bagent |vulkan|openvino|mpirun|\b(OWNER|SOURCE|PATH|MODEL)\b|--host"
    r"|^stoker bench .*-d |^stoker doctor -m(?!.* -d )"
)


def documented(stoker):
    """The commands of each page or help text, from `stoker` on."""
    texts = {
        page.name: "".join(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.S | re.M))
        for page in PAGES
    }
    for command in re.findall(r"^  (\w+)  ", call(stoker, "--help")[0], re.M):
        texts[command] = call(stoker, command, "--help")[0].partition("Examples:")[2]
    for name, text in texts.items():
        found = re.findall(
            r"(?:^\s*|\| |build/)(?:stoker|\./start) (.*)", text.replace("\\\n", ""), re.M
        )
        yield name, [f"stoker {line}" for line in found]


def arguments_of(line):
    words = shlex.split(line, comments=True)[1:]
    return list(itertools.takewhile(lambda word: word not in (">", "|", "&", "&&"), words))


def prepare(folder, model, arguments):
    """Makes the files that a command reads, under whatever names it gives them."""
    (folder / "models").mkdir(parents=True, exist_ok=True)
    for before, word in zip(["", *arguments], arguments, strict=False):
        is_source = before in ("-m", "-md", "inspect", "quantize")
        for name in word.split(",") if is_source else []:
            if name.endswith(".gguf"):
                shutil.copy(model, folder / name)
        if word.endswith(".txt") or (before == "-f" and word != "-"):
            (folder / word).write_text("Some words to read. " * 60)


@pytest.mark.unsanitized
def test_every_documented_command_parses_and_those_that_can_run_succeed(stoker, tmp_path):
    model = write_scripted_model(tmp_path / "model.gguf", "yes", context=32768)
    ran = set()
    for page, lines in documented(stoker):
        folder = tmp_path / page
        for line in lines:
            arguments = [word.replace("~", str(folder)) for word in arguments_of(line)]
            call(stoker, *arguments, "--help")
            if not arguments or CANNOT_RUN.search(line) or line in ran:
                continue
            ran.add(line)
            prepare(folder, model, arguments)
            if arguments[0] == "serve":
                with ServerProcess(["env", "-C", folder, stoker, *arguments], folder / "log"):
                    continue
            done = subprocess.run(
                [stoker, *arguments], cwd=folder, input=b"Hi", capture_output=True, timeout=600
            )
            assert done.returncode == 0, f"{page}: {line}\n{done.stderr.decode()}"
    assert len(ran) > 20


def test_links_between_pages_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, f"{page.name}: {path}#{anchor}"
