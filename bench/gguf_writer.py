"""A small streaming GGUF writer, and random weights of every tensor type."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 32
Bytes = NDArray[np.uint8]
Scalar = bool | int | float | str
Value = Scalar | Sequence[Scalar]


class TensorType(NamedTuple):
    id: int
    block_weights: int
    block_bytes: int
    unit_deviation: float = 1  # of random blocks whose scale is 1
    scale_at: int = 0  # where the block's f16 scale is
    offset_ratio: float = 0  # the f16 offset after it that centres the weights, for scale 1


TYPES = {
    "F32": TensorType(0, 1, 4),
    "F16": TensorType(1, 1, 2),
    "BF16": TensorType(30, 1, 2),
    "F8_E4M3": TensorType(43, 1, 1),
    "Q4_0": TensorType(2, 32, 18, 4.6),
    "Q4_1": TensorType(3, 32, 20, 4.6, offset_ratio=-7.5),
    "Q5_0": TensorType(6, 32, 22, 9.2),
    "Q5_1": TensorType(7, 32, 24, 9.2, offset_ratio=-15.5),
    "Q8_0": TensorType(8, 32, 34, 74),
    "Q2_K": TensorType(10, 256, 84, 14, 80, 1.5),
    "Q3_K": TensorType(11, 256, 110, 43, 108),
    "Q4_K": TensorType(12, 256, 144, 260, 0, 7.5),
    "Q5_K": TensorType(13, 256, 176, 530, 0, 15.5),
    "Q6_K": TensorType(14, 256, 210, 1370, 208),
    "IQ1_S": TensorType(19, 256, 50, 7.3),
    "IQ1_M": TensorType(29, 256, 56, 7.3),
    "IQ2_XXS": TensorType(16, 256, 66, 50),
    "IQ2_XS": TensorType(17, 256, 74, 50),
    "IQ2_S": TensorType(22, 256, 82, 50),
    "IQ3_XXS": TensorType(18, 256, 98, 150),
    "IQ3_S": TensorType(21, 256, 110, 145),
    "IQ4_NL": TensorType(20, 32, 18, 67),
    "IQ4_XS": TensorType(23, 256, 136, 1240),
    "TQ1_0": TensorType(34, 256, 54, 0.82, 52),
    "TQ2_0": TensorType(35, 256, 66, 1.2, 64),
    "MXFP4": TensorType(39, 32, 17, 2.9),
    "NVFP4": TensorType(40, 64, 36, 2.9),
    "Q1_0": TensorType(41, 128, 18, 1),
    "Q2_0": TensorType(42, 64, 18, 1.2),
}


class Tensor(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]  # the length of a row first
    chunks: Iterable[bytes | Bytes]  # read once, when the file is written

    @property
    def size(self) -> int:
        kind = TYPES[self.type]
        return math.prod(self.shape) // kind.block_weights * kind.block_bytes


def f32_tensor(name: str, values: NDArray[np.floating]) -> Tensor:
    return Tensor(name, "F32", values.shape[::-1], [values.astype("<f4").tobytes()])


def pack_string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def pack_value(value: Value) -> bytes:
    """Integers become u32, or i32 in arrays, as in published files."""
    is_array = not isinstance(value, Scalar)
    items = [value] if isinstance(value, Scalar) else value
    if isinstance(items[0], str):
        kind, data = 8, b"".join(pack_string(str(item)) for item in items)
    else:
        codes = {bool: (7, "?"), float: (6, "f"), int: (5, "i") if is_array else (4, "I")}
        kind, code = codes[type(items[0])]
        data = struct.pack(f"<{len(items)}{code}", *items)
    return (
        struct.pack("<IIQ", 9, kind, len(items)) if is_array else struct.pack("<I", kind)
    ) + data


def write_gguf(path: Path, metadata: Mapping[str, Value], tensors: Sequence[Tensor]) -> Path:
    """The file appears under its name only when it is whole. Returns `path`."""
    header = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(metadata)))
    for key, value in metadata.items():
        header += pack_string(key) + pack_value(value)
    offset = 0
    for tensor in tensors:
        dims = len(tensor.shape)
        header += pack_string(tensor.name)
        header += struct.pack(f"<I{dims}QIQ", dims, *tensor.shape, TYPES[tensor.type].id, offset)
        offset += tensor.size + -tensor.size % ALIGNMENT

    partial = path.with_name(path.name + ".part")
    with partial.open("wb") as file:
        file.write(header + bytes(-len(header) % ALIGNMENT))
        for tensor in tensors:
            start = file.tell()
            file.writelines(
                chunk if isinstance(chunk, bytes) else chunk.data for chunk in tensor.chunks
            )
            written = file.tell() - start
            if written != tensor.size:
                raise ValueError(f"{tensor.name} has {written} bytes instead of {tensor.size}")
            file.write(bytes(-written % ALIGNMENT))
    return partial.replace(path)


def near_e4m3(values: NDArray[np.float32]) -> Bytes:
    size = np.minimum(np.abs(values), np.float32(448))
    normal = ((size.view(np.uint32) + 0x80000) >> 20) - 960
    bits = np.where(size < 2**-6, np.rint(size * 512), normal).astype(np.uint8)
    return (bits | np.signbit(values) << 7).astype(np.uint8)


def random_floats(name: str, count: int, deviation: float, rng: np.random.Generator) -> Bytes:
    values = (rng.random(count, np.float32) - np.float32(0.5)) * np.float32(deviation * 12**0.5)
    if name == "F8_E4M3":
        return near_e4m3(values)
    if name == "BF16":
        return (values.view(np.uint32) >> 16).astype("<u2").view(np.uint8)
    return values.astype("<f2" if name == "F16" else "<f4").view(np.uint8)


def random_blocks(name: str, count: int, deviation: float, rng: np.random.Generator) -> Bytes:
    """`count` weights that centre on 0: random bytes, under scales that give about `deviation`."""
    kind = TYPES[name]
    if kind.block_weights == 1:
        return random_floats(name, count, deviation, rng)
    total = count // kind.block_weights
    size = total * kind.block_bytes
    data: Bytes = rng.bit_generator.random_raw(size // 8 + 1).view(np.uint8)[:size]
    blocks = data.reshape(total, kind.block_bytes)
    scales = (rng.random((total, 4 if name == "NVFP4" else 1)) + 0.5) * deviation
    scales /= kind.unit_deviation
    if name == "MXFP4":
        blocks[:, :1] = np.rint(np.log2(scales)) + 127
    elif name == "NVFP4":
        blocks[:, :4] = near_e4m3(scales.astype(np.float32))
    elif name == "IQ1_M":  # its scale is spread over the top nibbles of four words
        nibbles = scales.astype("<f2").view("<u2") >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        signs = np.where(blocks[:, kind.scale_at, None] & 1, 1, -1)
        factors = np.array([1, kind.offset_ratio]) if kind.offset_ratio else signs
        halves = (scales * factors).astype("<f2").view(np.uint8)
        blocks[:, kind.scale_at : kind.scale_at + halves.shape[1]] = halves
    return data


def random_tensor(
    name: str, type_name: str, shape: tuple[int, ...], deviation: float, rng: np.random.Generator
) -> Tensor:
    def chunks() -> Iterator[Bytes]:
        count, step = math.prod(shape), 1 << 20
        for done in range(0, count, step):
            yield random_blocks(type_name, min(step, count - done), deviation, rng)

    return Tensor(name, type_name, shape, chunks())
