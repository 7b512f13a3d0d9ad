"""Reading GGUF: every type against the `gguf` package, shards, and files that are not right."""

import json
import struct
import subprocess

import gguf
import numpy as np
import pytest
from gguf_writer import TYPES, Tensor, pack_string, pack_value, write_gguf


def fp8(bits):
    exponent, mantissa = bits >> 3 & 15, bits & 7
    size = np.where(exponent, (1 + mantissa / 8) * 2.0**exponent / 128, mantissa / 512)
    return np.where(bits & 127 == 127, np.nan, np.where(bits & 128, -size, size))


def small_fields(blocks, bits):
    fields = blocks[:, 2:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return blocks[:, :2].copy().view("<f2").astype(np.float32), fields.reshape(len(blocks), -1)


def reference(name, blocks):
    """The `gguf` package, or the format's definition for types newer than its release."""
    if name in gguf.GGMLQuantizationType.__members__:
        try:
            return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
        except NotImplementedError:
            pass
    if name == "F8_E4M3":
        return fp8(blocks)
    scale, q = small_fields(blocks, {"Q1_0": 1, "Q2_0": 2}[name])
    return scale * (2 * q - 1 if name == "Q1_0" else q - 1)


@pytest.fixture
def decode(build):
    def run(path):
        output = subprocess.check_output([build / "tests/format/decode_tensors", path])
        return np.frombuffer(output, np.float32)

    return run


@pytest.fixture
def inspect(stoker):
    def run(path):
        return json.loads(subprocess.check_output([stoker, "inspect", "--json", path]))

    return run


@pytest.fixture
def complaint(stoker):
    def run(path):
        result = subprocess.run([stoker, "inspect", path], capture_output=True, text=True)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        return result.stderr

    return run


def test_every_type_decodes_exactly(decode, tmp_path):
    """Wholly random bytes reach every grid entry, and subnormal, infinite and NaN scales."""
    rng = np.random.default_rng(0)
    tensors, expected = [], []
    for name, kind in TYPES.items():
        shape = (kind.block_weights, (1 << 18) // kind.block_weights)
        blocks = rng.integers(0, 256, (shape[1], kind.block_bytes), np.uint8)
        tensors.append(Tensor(name, name, shape, [blocks.tobytes()]))
        with np.errstate(all="ignore"):
            expected.append(reference(name, blocks).ravel())
    found = decode(write_gguf(tmp_path / "types.gguf", {}, tensors)).reshape(len(TYPES), -1)
    assert len(TYPES) == 29
    for name, ours, theirs in zip(TYPES, found, expected, strict=True):
        assert np.array_equal(ours, theirs, equal_nan=True), name


def write_with_package(path, alignment=None, **options):
    writer = gguf.GGUFWriter(path, "novel", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_int8("i8", -3)
    writer.add_uint16("u16", 65535)
    writer.add_int64("i64", -(2**62))
    writer.add_float64("f64", 0.1)
    writer.add_bool("flag", True)
    writer.add_string("text", 'a "line"\n')
    writer.add_array("short", ["a", "é"])
    writer.add_array("long", list(range(1000)))
    for index in range(5):
        writer.add_tensor(f"t{index}", np.arange(6, dtype=np.float32).reshape(2, 3) + 6 * index)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(("version", "alignment"), [(2, None), (3, 256)])
def test_reads_what_the_package_writes(decode, inspect, tmp_path, version, alignment):
    path = write_with_package(tmp_path / "a.gguf", alignment)
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])
    assert decode(path).tolist() == list(range(30))
    report = inspect(path)
    assert report["format"] == f"GGUF v{version}"
    assert report["tensors"][4] == {"name": "t4", "type": "F32", "shape": [3, 2], "bytes": 24}
    assert report["types"] == [{"type": "F32", "tensors": 5, "parameters": 30, "bytes": 120}]
    expected = {"i8": -3, "u16": 65535, "i64": -(2**62), "f64": 0.1, "flag": True}
    expected |= {"text": 'a "line"\n', "short": ["a", "é"], "long": {"count": 1000}}
    assert {key: report["metadata"][key] for key in expected} == expected
    assert not report["runs"] and "novel" in report["problem"]


@pytest.fixture(params=[False, True], ids=["full first shard", "empty first shard"])
def shards(request, tmp_path):
    write_with_package(tmp_path / "m.gguf", split_max_tensors=2, small_first_shard=request.param)
    return sorted(tmp_path.iterdir())


def test_shards_are_one_model(decode, inspect, shards):
    assert decode(shards[0]).tolist() == list(range(30))
    assert inspect(shards[0])["file_size"] == sum(path.stat().st_size for path in shards)


def test_faults_of_shards_are_named(complaint, shards):
    first, second, *_, last = shards
    assert f"-00001-of-0000{len(shards)}" in complaint(second)
    last.write_bytes(last.read_bytes()[:-20])
    assert f"{last}: the file is truncated" in complaint(first)
    last.replace(second)
    assert "is truncated" in complaint(first)
    second.write_bytes(first.read_bytes())
    assert f"{second}: the file is not shard 2" in complaint(first)
    second.unlink()
    assert f"shard 2 of {len(shards)} is missing" in complaint(first)
    assert "name must end in" in complaint(first.rename(first.with_name("renamed.gguf")))


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def entry(name="w", shape=(32,), kind=0, offset=0):
    return pack_string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def key(name, value):
    return pack_string(name) + pack_value(value)


DATA = bytes(1024)
BAD_FILES = {
    "is empty": b"",
    "is an HTML page": b"\xef\xbb\xbf\r\n<!DOCTYPE html>\r\n<html>",
    "is a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "is a safetensors file": struct.pack("<Q", 20) + b'{"__metadata__": {}}',
    'its magic is "PWRI" (50 57 52 49)': b"PWRI" + DATA,
    'its magic is "...." (00 00 00 00)': DATA,
    "truncated: it ends inside its header, after 2 bytes": b"GG",
    "truncated: it has 164 bytes and should have 192": header(1) + entry() + bytes(107),
    "truncated: it ends inside": header(keys=1) + struct.pack("<Q", 2**64 - 1) + DATA,
    "version 1 is not supported": header(version=1),
    "big-endian": header(version=3 << 24),
    "impossible tensor count: 4611686018427387904": header(2**62),
    "impossible key count: 1000000": header(keys=10**6) + DATA,
    "key k appears twice": header(keys=2) + key("k", 1) * 2,
    "key k has the unknown value type 13": header(keys=1) + pack_string("k") + b"\15" + DATA,
    "key k has an impossible length": header(keys=1)
    + pack_string("k")
    + struct.pack("<IIQ", 9, 10, 2**61),
    "no key name at byte 24": header(keys=1) + key("\x1b[2J", 1),
    "general.alignment": header(keys=1) + key("general.alignment", 0),
    "tensor w has the unsupported tensor type 77": header(1) + entry(kind=77) + DATA,
    "31 (Q4_0_4_4, withdrawn)": header(1) + entry(kind=31) + DATA,
    "ik_llama.cpp": header(1) + entry(kind=139) + DATA,
    "impossible shape: 5 dimensions": header(1) + entry(shape=(1,) * 5) + DATA,
    "impossible shape [32, 0,": header(1) + entry(shape=(32, 0)) + DATA,
    "impossible shape [4294967296, 4294967296,": header(1) + entry(shape=(2**32, 2**32)) + DATA,
    "rows of 32 weights are not whole Q4_K blocks": header(1) + entry(kind=12) + DATA,
    "impossible offset 18446744073709551584": header(1) + entry(offset=2**64 - 32) + DATA,
    "tensors overlap": header(2) + entry() + entry("x", offset=32) + DATA,
    "tensor w appears twice": header(2) + entry() + entry(offset=128) + DATA,
}


@pytest.mark.parametrize("words", BAD_FILES)
def test_a_bad_file_is_called_what_it_is(complaint, tmp_path, words):
    path = tmp_path / "model.gguf"
    path.write_bytes(BAD_FILES[words])
    line = complaint(path)
    assert words in line.removeprefix(line[: line.index(str(path)) + len(str(path))])


def test_a_missing_file_is_named(complaint, tmp_path):
    assert "absent.gguf: No such file" in complaint(tmp_path / "absent.gguf")
