"""Running the program as a user does."""

import subprocess

ON_CPU = ("--device", "cpu", "-t", "1")


def call(stoker, *arguments, given=b"", status=0):
    """Returns standard output and standard error, as text."""
    command = [stoker, *(a if isinstance(a, bytes) else str(a) for a in arguments)]
    result = subprocess.run(command, input=given, capture_output=True, timeout=300)
    errors = result.stderr.decode()
    assert result.returncode == status, errors
    return result.stdout.decode(), errors


def refusal(stoker, *arguments, given=b"", status):
    """Returns the one line that says what was wrong."""
    output, errors = call(stoker, *arguments, given=given, status=status)
    lines = [line for line in errors.splitlines() if line.startswith("stoker: ")]
    assert output == ""
    assert lines == errors.splitlines()[-1:]
    return lines[0]
