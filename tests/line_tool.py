"""Talks to a test program that is built on tests/text/tool.h."""

import json
import subprocess


class ToolError(Exception):
    """The library's message for a request that failed."""


class LineTool:
    def __init__(self, program):
        self.process = subprocess.Popen([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()
        assert self.process.returncode == 0

    def ask(self, request):
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, "the program died"
        answer = json.loads(line)
        if "error" in answer:
            raise ToolError(answer["error"])
        return answer


def mutate(generator, text):
    """Cuts, copies or moves a few short stretches of a text."""
    for _ in range(generator.randint(1, 3)):
        at, source = (generator.randrange(len(text) + 1) for _ in range(2))
        inserted = text[source : source + generator.randrange(8)]
        text = text[:at] + inserted + text[at + generator.randrange(4) :]
    return text
