"""Runs a whole model on any device, in every kind of step, and compares its logits.

    check_family(build, "gemma3", tmp_path, Device("vulkan"))    # with transformers' record
    check_file(build, path, Device("cpu", isa="avx2"), INT8)     # with the f32 interpreter

An error is the root mean square of a row's differences, over that of all the expected logits.
"""

import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from families.tiny_models import TINY_MODELS, VOCABULARY, write_checkpoint

RECORDS = Path(__file__).parent / "records"
LENGTH = 160  # past two pages, the window and the original RoPE context
KEPT = 4  # logits of each position in a record
TOKENS = (np.random.PCG64(1).random_raw(LENGTH) % 94 + 33).astype(np.int32)  # printable ASCII

# The largest error for each precision of activations and caches: its rounding step (2^-24 in sums
# of hundreds of terms, 2^-9, and 2^-8 of a block's largest value), grown through the layers.
F32, HALF, INT8 = 1e-4, 0.04, 0.15


@dataclass(frozen=True)
class Device:
    name: str = "reference"
    isa: str = ""
    kv: str = ""
    properties: tuple = ()
    threads: int = 1
    placement: tuple = ()  # dump_logits' flags for several devices

    def arguments(self):
        named = {"device": self.name, "isa": self.isa, "kv": self.kv, "threads": self.threads}
        flags = [f"--{flag}={value}" for flag, value in named.items() if value]
        return [*flags, *self.placement, *(f"--property={setting}" for setting in self.properties)]

    @property
    def tolerance(self):
        return F32 if self.name == "reference" else HALF


REFERENCE = Device()


class Part(NamedTuple):
    """The next `count` tokens of a sequence, and the logits of the last `outputs` of them."""

    sequence: int
    count: int
    outputs: int
    is_prompt: bool = True


def decode(sequence, count=1):
    return Part(sequence, count, count, is_prompt=False)


# Every sequence reads the same tokens, so that one record serves all schedules.
SCHEDULES = {
    "prompt": [[Part(0, LENGTH, LENGTH)]],
    "chunks, then decode": [
        [Part(0, 37, 0)],
        [Part(0, 1, 1)],
        [Part(0, 70, 5)],
        [Part(0, 15, 15)],
        *[[decode(0)]] * 8,
        [decode(0, 4)],
        [decode(0)],
    ],
    "several sequences": [
        [Part(0, 62, 1), Part(1, 3, 3)],
        [decode(0), Part(1, 66, 2), Part(2, 20, 0)],
        [decode(0), decode(1), Part(2, 25, 4)],
        *[[decode(0), decode(1, 3), decode(2)]] * 4,
    ],
}


def dump_logits(build, path, script=b"", arguments=(), env=None):
    command = [build / "tests/families/dump_logits", path, *arguments]
    return subprocess.run(command, input=script, capture_output=True, env=env, timeout=900)


def run_steps(build, path, steps, device=REFERENCE, tokens=TOKENS, context=None, env=None):
    """Returns the position of each output, and the logits."""
    script, positions, lengths = [], [], {}
    for parts in steps:
        script.append(len(parts))
        for part in parts:
            begin = lengths.get(part.sequence, 0)
            end = lengths[part.sequence] = begin + part.count
            script += [part.sequence, part.is_prompt, part.outputs, part.count, *tokens[begin:end]]
            positions += range(end - part.outputs, end)
    limits = {
        "context": context or len(tokens),
        "rows": max(sum(part.count for part in parts) for parts in steps),
        "sequences": max(lengths) + 1,
    }
    arguments = device.arguments() + [f"--{flag}={value}" for flag, value in limits.items()]
    done = dump_logits(build, path, np.array(script, np.int32).tobytes(), arguments, env)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return np.array(positions), np.frombuffer(done.stdout, np.float32).reshape(len(positions), -1)


def run_prompt(build, path, device=REFERENCE, tokens=TOKENS, context=None):
    steps = [[Part(0, len(tokens), len(tokens))]]
    return run_steps(build, path, steps, device, tokens, context)[1]


def kept(logits):
    """The few logits of each position that a record holds."""
    columns = np.arange(len(logits) * KEPT).reshape(-1, KEPT) * 37 % VOCABULARY
    return np.take_along_axis(logits, columns, axis=1)


def record_of(name, oracle="transformers"):
    with np.load(RECORDS / f"{oracle}.npz") as records:
        return records[name]


def row_errors(found, expected):
    return np.sqrt(np.mean((found - expected) ** 2, axis=1) / np.mean(expected**2))


def disagreement(errors, tolerance, has_experts=False):
    """Why these rows do not agree, or None.

    Below f32, a near tie in a router can fall the other way, which changes that row much and the
    next ones a little; so with experts, a tenth of the rows may be further off.
    """
    allowed = len(errors) // 10 if has_experts and tolerance > F32 else 0
    beyond = np.flatnonzero(~(errors <= tolerance))
    if np.isfinite(errors).all() and len(beyond) <= allowed:
        return None
    return (
        f"{len(beyond)} of {len(errors)} rows are beyond {tolerance}, from row {beyond[0]} on; "
        f"the median error is {np.median(errors):.3g} and the largest {errors.max():.3g}"
    )


def check_file(build, path, device, tolerance=None, has_experts=False, schedules=None, env=None):
    """Compares each schedule with one pass of the f32 interpreter, whose logits it returns."""
    expected = run_prompt(build, path)
    for title in schedules or SCHEDULES:
        if title == "prompt" and device == REFERENCE:
            continue
        positions, found = run_steps(build, path, SCHEDULES[title], device, env=env)
        errors = row_errors(found, expected[positions])
        fault = disagreement(errors, tolerance or device.tolerance, has_experts)
        assert not fault, f"{path.name} on {device}, {title}: {fault}"
    return expected


def check_family(build, name, folder, device=REFERENCE, tolerance=None, **more):
    """The device agrees with the interpreter in every logit, and that with transformers."""
    model = TINY_MODELS[name]
    path = write_checkpoint(model, folder / name)
    if "quantization_config" in model.config and device != REFERENCE:
        tolerance = tolerance or INT8
    expected = check_file(build, path, device, tolerance, model.has_experts, **more)
    fault = disagreement(row_errors(kept(expected), record_of(name)), F32)
    assert not fault, f"{name} against transformers: {fault}"
