"""Runs `stoker serve` or llama-server on a free port of loopback, and talks to it."""

import http.client
import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

TIMEOUT = 600
Result = TypeVar("Result")


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self) -> Any:
        return json.loads(self.text)


def wait_for(condition: Callable[[], Result | None]) -> Result:
    """The first true value of `condition`."""
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {TIMEOUT} s in vain")
        time.sleep(0.02)
    return result


def events(response: http.client.HTTPResponse) -> Iterator[Any]:
    """The JSON of each server-sent event, as it arrives."""
    for line in response:
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: ").decode())


class ServerProcess:
    def __init__(self, command: Sequence[object], log_path: Path) -> None:
        self.log_path = log_path
        with log_path.open("wb") as log:
            words = [*map(str, command), "--port", "0"]
            self.process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            self.port = int(self.wait_for_log(r"listening on http://\S+:(\d+)")[1])
            self.url = f"http://127.0.0.1:{self.port}"
            wait_for(lambda: self.request("/health").status == 200)
        except BaseException:
            self.process.kill()
            self.process.wait()
            raise

    def __enter__(self) -> "ServerProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        try:
            status = self.process.wait(TIMEOUT)
        finally:
            self.process.kill()
        if status != 0:
            raise RuntimeError(f"the server ended with status {status}:\n{self.log}")

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        def search() -> re.Match[str] | None:
            ended = self.process.poll() is not None
            if not (match := re.search(pattern, self.log)) and ended:
                raise RuntimeError(f"the server ended without {pattern!r}:\n{self.log}")
            return match

        return wait_for(search)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def open(
        self,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        method: str | None = None,
    ) -> http.client.HTTPResponse:
        """Returns once the headers have come. Closing the response closes the connection."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        usual = {"Content-Type": "application/json", "Connection": "close"}
        method = method or ("GET" if data is None else "POST")
        connection.request(method, path, data, usual | dict(headers or {}))
        return connection.getresponse()

    def request(
        self,
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        method: str | None = None,
    ) -> Answer:
        with self.open(path, body, headers, method) as response:
            return Answer(response.status, response.headers, response.read().decode())

    def call(self, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Any:
        """The JSON of an answer that must succeed."""
        answer = self.request(path, body, headers)
        if answer.status != 200:
            raise RuntimeError(f"{path} answered {answer.status}: {answer.text}")
        return answer.json

    def stream(self, path: str, body: Mapping[str, object]) -> list[Any]:
        with self.open(path, {**body, "stream": True}) as response:
            if response.status != 200:
                raise RuntimeError(f"{path} answered {response.status}: {response.read()!r}")
            return list(events(response))
