"""`stoker run`, and `stoker chat` on a terminal."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import termios
import time

import pytest
from cli.commands import ON_CPU, call, refusal
from scripted_model import write_scripted_model

SCRIPTS = {
    "": ["Hello", " there", ",", " friend", "."],
    "Think": "<think>\nLet me see.\n</think>\n\nIt is four.",
    "Weather": "It is sunny.",
    "Escape": "a\x1b[2Jb",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("run") / "model.gguf", SCRIPTS)


@pytest.fixture
def run(stoker, model):
    return lambda *arguments, **options: call(
        stoker, "run", "-m", model, *ON_CPU, *arguments, **options
    )


def prompt_tokens(errors):
    return int(re.search(r"prompt: (\d+) tokens", errors)[1])


def test_only_the_answer_goes_to_standard_output(run):
    output, errors = run("-p", "Think", "-fa", "on", "--jinja", "-ngl", "0")
    assert output == "It is four.\n"
    assert "Let me see." in errors
    for promised in ("device: cpu", "bits per weight", "context: 8192 tokens", "keys ", "memory: "):
        assert promised in errors
    assert run("-p", "Think", "-q") == ("It is four.\n", "")


def test_the_prompt_comes_from_an_argument_a_file_or_a_pipe(stoker, model, run, tmp_path):
    (tmp_path / "prompt").write_text("Weather")
    assert run("-f", tmp_path / "prompt")[0] == "It is sunny.\n"
    assert run(given=b"Weather\n")[0] == "It is sunny.\n"
    assert run("-p", "Hi", "-f", "-", given=b"Weather")[0] == "It is sunny.\n"
    assert run("-p", "Hi", "-sys", "Weather")[0] == "It is sunny.\n"
    assert call(stoker, "chat", "-m", model, *ON_CPU, given=b"Weather")[0] == "It is sunny.\n"


def test_a_file_from_windows_reads_like_a_clean_one(run):
    assert prompt_tokens(run("--raw", given=b"\xef\xbb\xbfa\r\nb\r\n")[1]) == 3
    assert prompt_tokens(run("--raw", "-p", r"a\nb")[1]) == 4
    assert prompt_tokens(run("--raw", "-e", "-p", r"a\nb")[1]) == 3


def test_a_reply_that_is_cut_says_so(run):
    output, errors = run("-p", "Hi", "-n", 2, "-q")
    assert output == "Hello there\n"
    assert "limit of 2 tokens" in errors
    output, errors = run("--raw", "-p", "12345", "-c", 7, "-q")
    assert output == "Hello there\n"
    assert "context of 7 tokens is full" in errors
    assert run("-p", "Hi", "--stop", ", f", "-q") == ("Hello there\n", "")


def test_options_reach_the_template_and_the_sampler(stoker, model, run, tmp_path):
    (tmp_path / "template").write_text("Weather {{ messages[0].content }}:")
    assert run("-p", "Hi", "--chat-template-file", tmp_path / "template")[0] == "It is sunny.\n"
    (token,) = json.loads(call(stoker, "tokenize", "-m", model, "-p", "#", "--ids")[0])
    assert run("-p", "Hi", "-l", f"{token}+1000", "-n", 3)[0] == "###\n"
    wild = ("-p", "Hi", "--temp", 1000, "--top-p", 1, "--min-p", 0, "-n", 20, "--ignore-eos")
    assert run(*wild, "-s", 1)[0] == run(*wild, "-s", 1)[0] != run(*wild, "-s", 2)[0]


def test_a_template_that_drops_the_question_is_refused(stoker, model, tmp_path):
    (tmp_path / "page").write_text("<!doctype html><title>Not found</title>")
    arguments = ("-m", model, *ON_CPU, "-p", "Hi", "--chat-template-file", tmp_path / "page")
    assert "shows none of the messages" in refusal(stoker, "run", *arguments, status=1)


def test_requantizing_is_reported(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    output, errors = run("-p", "Hi", "--requantize", "Q8_0")
    assert output == "Hello there, friend.\n"
    assert re.search(r"^model: .* Q8_0", errors, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "given", "words"),
    [
        (["--raw", "-c", 8], b"123456789", "(9 tokens) exceeds the available context size (8 "),
        (["-f", "missing.txt"], b"", "missing.txt"),
        ([], "Hi".encode("utf-16"), "standard input is not UTF-8 text at byte 0"),
        ([], "café".encode("latin-1"), "not UTF-8 text at byte 3"),
        (["-p", b"caf\xe9"], b"", "not UTF-8"),
        (["--raw", "-p", ""], b"", "empty"),
        (["--memory", "10k"], b"Hi", "too little memory on cpu"),
        (["--device", "tpu"], b"Hi", 'unknown device "tpu"'),
        (["-ctk", "q1_9"], b"Hi", "q1_9"),
        (["--requantize", "Q9"], b"Hi", "Q9"),
        (["-l", "999999+1"], b"Hi", "token 999999"),
        (["-m", "missing.gguf"], b"Hi", "missing.gguf"),
        (["-m", __file__], b"Hi", "GGUF"),
    ],
)
def test_bad_input_gets_one_line(stoker, model, arguments, given, words):
    assert words in refusal(stoker, "run", "-m", model, *ON_CPU, *arguments, given=given, status=1)


def test_a_full_disk_is_a_failure(stoker, model):
    with open("/dev/full", "w") as full:
        command = [stoker, "run", "-m", model, *ON_CPU, "-p", "Hi"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, timeout=300)
    assert result.returncode == 1
    assert b"cannot write to standard output" in result.stderr


class Terminal:
    def __init__(self, *command):
        self.master, slave = pty.openpty()
        self.process = subprocess.Popen(
            [str(word) for word in command],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,  # libedit passes a signal on to its whole process group
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C", "EDITRC": os.devnull},
        )
        os.close(slave)
        self.unread = b""

    def expect(self, text):
        """Returns what came before it."""
        while text.encode() not in self.unread:
            assert select.select([self.master], [], [], 60)[0], self.unread
            self.unread += os.read(self.master, 65536)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def type(self, text):
        # The editor shows its prompt before it takes the terminal, which would act on keys itself.
        deadline = time.monotonic() + 60
        while termios.tcgetattr(self.master)[3] & termios.ICANON:
            assert time.monotonic() < deadline
            time.sleep(0.005)
        os.write(self.master, text.encode())

    def ask(self, text):
        """Returns all that is shown up to the next prompt."""
        self.type(text)
        return self.expect("\n> ")


@pytest.fixture
def chat(stoker):
    opened = []

    def start(model, *arguments):
        opened.append(Terminal(stoker, "chat", "-m", model, *ON_CPU, *arguments))
        opened[-1].expect("\n> ")
        return opened[-1]

    yield start
    for terminal in opened:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.master)


def test_a_chat_remembers_and_edits(chat, model):
    terminal = chat(model)
    first = terminal.ask("Weather\n")
    assert "It is sunny." in first
    second = terminal.ask("And so?\n")
    assert "It is sunny." in second
    assert int(re.search(r"(\d+) cached", second)[1]) >= prompt_tokens(first)
    assert prompt_tokens(terminal.ask("/regen\n")) == prompt_tokens(second)

    terminal.ask("/clear\n")
    assert "Hello there" in terminal.ask("\x1b[A" * 3 + "\n")  # "And so?", from the history
    terminal.ask("/clear\n")
    assert prompt_tokens(terminal.ask("eatherx\x7f\x01Wé\n")) == prompt_tokens(first) + 8
    terminal.ask("/clear\n")
    terminal.type("one\\\n")
    terminal.expect("\n. ")
    typed = prompt_tokens(terminal.ask("two\n"))
    terminal.ask("/clear\n")
    assert prompt_tokens(terminal.ask("one\ntwo\n")) == typed  # pasted

    assert "a\ufffd[2Jb" in terminal.ask("Escape\n")
    terminal.type("\x04")
    assert terminal.process.wait(60) == 0


def test_ctrl_c_stops_a_reply_and_not_the_chat(stoker, chat, model):
    (token,) = json.loads(call(stoker, "tokenize", "-m", model, "-p", "#", "--ids")[0])
    terminal = chat(model, "-c", 200000, "-l", f"{token}+1000")
    terminal.type("Hi\n")
    terminal.expect("###")
    terminal.process.send_signal(signal.SIGINT)
    assert "cut off" not in terminal.expect("\n> ")
    terminal.type("half a line")
    terminal.expect("half a line")
    # A signal that comes just before the editor's next read does not break that off.
    while not select.select([terminal.master], [], [], 0.2)[0]:
        terminal.process.send_signal(signal.SIGINT)
    terminal.expect("\n> ")
    terminal.type("/exit\n")
    assert terminal.process.wait(60) == 0


def test_a_message_that_overflows_leaves_the_chat_as_it_was(chat, model):
    terminal = chat(model, "-c", 100)
    terminal.ask("Weather\n")
    assert "exceeds the available context size (100 tokens)" in terminal.ask("x" * 100 + "\n")
    assert "It is sunny." in terminal.ask("And so?\n")
