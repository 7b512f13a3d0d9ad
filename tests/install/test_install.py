"""What `meson install` and the .deb put in place works without the clone and without variables."""

import re
import shutil
import subprocess

import pytest
from conftest import ROOT
from scripted_model import write_scripted_model
from server_process import ServerProcess

pytestmark = pytest.mark.unsanitized


def run(*command, **options):
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, timeout=3600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my mödels")
    return write_scripted_model(folder / "a model.gguf", {"": "Hello.", "More": "That is all."})


@pytest.fixture(scope="module")
def prefix(build, tmp_path_factory):
    """The build under test, installed somewhere other than where it was configured to go."""
    root = tmp_path_factory.mktemp("root")
    run("meson", "install", "-C", build, "--no-rebuild", "--destdir", root)
    return next(root.rglob("bin/stoker")).parent.parent


def check_program(prefix, model, scratch):
    bare = ("env", "-i", "-C", "/", prefix / "bin" / "stoker")
    assert run(*bare, "run", "-m", model.parent, "-t", "1", "-p", "Hi") == "Hello.\n"
    with ServerProcess([*bare, "serve", "-m", model, "-t", "1"], scratch / "server.log") as server:
        assert "Prism" in server.request("/page/libraries.js").text


def check_example(prefix, model, scratch):
    described = next(prefix.rglob("stoker.pc"))
    moved = "--define-variable=prefix=" + str(prefix).replace(" ", "\\ ")
    source = prefix / "share/doc/stoker/examples/chat.c"
    # pkg-config escapes its output for a shell, byte by byte.
    script = """flags=$(PKG_CONFIG_PATH=$1 pkg-config "$2" --cflags --libs stoker) &&
        eval 'cc -Wall -Werror "$0" -o chat' "$flags" """
    run("sh", "-c", script, source, described.parent, moved, cwd=scratch)
    variables = {"LD_LIBRARY_PATH": str(described.parent.parent)}
    assert run(scratch / "chat", model, "Hi", "More", env=variables) == "Hello.\nThat is all.\n"


def test_the_installed_program_and_library_work(prefix, model, tmp_path):
    check_program(prefix, model, tmp_path)
    check_example(prefix, model, tmp_path)


def test_the_library_exports_its_header_and_cannot_print_or_exit(prefix):
    def symbols(kind):
        listing = run("nm", "-D", f"--{kind}-only", next(prefix.rglob("libstoker.so")))
        return {line.split()[-1].partition("@")[0] for line in listing.splitlines()}

    header = (prefix / "include" / "stoker.h").read_text()
    assert symbols("defined") == set(re.findall(r"^(?!typedef)\w.*?(stoker_\w+)\(", header, re.M))
    loud = {
        "exit",
        "_exit",
        "abort",
        "stdout",
        "stderr",
        "printf",
        "__printf_chk",
        "puts",
        "perror",
    }
    assert not symbols("undefined") & loud


def test_the_man_page_is_clean_and_has_every_option(prefix, stoker):
    page = prefix / "share/man/man1/stoker.1"
    if shutil.which("mandoc"):
        lint = subprocess.run(
            ["mandoc", "-Tlint", "-Wwarning", page], capture_output=True, text=True
        )
        assert [line for line in lint.stdout.splitlines() if "date" not in line] == []
    text = page.read_text().replace("\\-", "-")
    for command in re.findall(r"^  (\w+)  ", run(stoker, "--help"), re.M):
        assert f".SS stoker {command} " in text
        for name in re.findall(r"^  (-[\w-]+)", run(stoker, command, "--help"), re.M):
            assert f"\\fB{name}\\fR" in text


def complete_in_bash(prefix, line):
    script = """source "$0"; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _stoker stoker "${@: -1}" "${@: -2:1}"; printf '%s\\n' "${COMPREPLY[@]}" """
    completions = prefix / "share/bash-completion/completions/stoker"
    return run("bash", "-c", script, completions, *line.split(" "))


def complete_in_fish(prefix, line):
    completions = prefix / "share/fish/vendor_completions.d/stoker.fish"
    script = "source $argv[1]; complete -C $argv[2] | cut -f 1"
    return run("fish", "--no-config", "-c", script, completions, line)


def complete_in_zsh(prefix, line):
    """Its completion needs a terminal, in which Tab inserts every match."""
    script = r"""zmodload zsh/zpty
        zpty shell zsh -f
        zpty -w shell "fpath=(${(q)1} \$fpath); autoload compinit; compinit -uD"
        zpty -w shell "zstyle ':completion:*' completer _all_matches _complete"
        zpty -w shell "zstyle ':completion:*' insert true"
        zpty -w shell 'stoker() { print -r "<$*>"; exit }'
        zpty -w shell "$2"$'\t'
        zpty -r shell"""
    shown = run("zsh", "-fc", script, "zsh", prefix / "share/zsh/site-functions", line)
    words = re.findall(r"<([^<>$]*)>$", shown, re.M)[-1].split()
    return "\n".join(words[line.count(" ") - 1 :])


@pytest.mark.parametrize("complete", [complete_in_bash, complete_in_fish, complete_in_zsh])
def test_each_shell_completes_commands_options_and_values(prefix, complete):
    for line, expected in {
        "stoker doc": {"doctor"},
        "stoker serve --models-": {"--models-dir", "--models-max"},
        "stoker run -m x --reasoning o": {"on", "off"},
        "stoker agent open": {"opencode"},
    }.items():
        assert set(complete(prefix, line).split()) == expected


def test_the_pkgbuild_has_this_version_and_the_packages_of_start(stoker):
    script = """source packaging/PKGBUILD; echo "$pkgver" "${depends[@]}" "${makedepends[@]}"
        source scripts/packages.sh; awk '$1 == "run" { print $3 }' <<<"$packages" """
    declared, *needed = run("bash", "-c", script, cwd=ROOT).splitlines()
    assert f"stoker {declared.split()[0]}\n" == run(stoker, "--version")
    implied = {"-", "gcc", "pkgconf", "ninja", "ca-certificates"}  # by base-devel, meson and curl
    assert set(needed) - implied <= set(declared.split())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("dpkg"), reason="needs Debian or Ubuntu")
def test_the_deb_and_another_prefix_work_once_the_clone_is_deleted(model, tmp_path):
    clone, unpacked, elsewhere = (tmp_path / name for name in ("clone", "deb", "my prëfix"))
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".git", "build", "build-*"))
    package = run(clone / "packaging" / "deb", "-Dwerror=true").strip()
    assert "libmicrohttpd" in run("dpkg-deb", "--field", package, "Depends")
    run("dpkg-deb", "--extract", package, unpacked)
    run("meson", "configure", clone / "build-deb", "--prefix", elsewhere)
    run("meson", "install", "-C", clone / "build-deb")
    shutil.rmtree(clone)

    for prefix in (unpacked / "usr", elsewhere):
        check_program(prefix, model, tmp_path)
        check_example(prefix, model, tmp_path)
    assert (
        '"/usr/bin/stoker" serve' in (unpacked / "usr/lib/systemd/user/stoker.service").read_text()
    )
    unit = (elsewhere / "share/systemd/user/stoker.service").read_text()
    assert f'"{elsewhere}/bin/stoker" serve' in unit
