"""Tiny models as GGUF keys and f32 arrays, to be compared, changed and written again."""

import json
import zlib
from dataclasses import dataclass

import gguf
import numpy as np
from families.whole_model import LENGTH, record_of
from gguf_writer import f32_tensor, write_gguf


@dataclass
class Contents:
    keys: dict
    tensors: dict

    @classmethod
    def read(cls, path):
        reader = gguf.GGUFReader(path)
        keys = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
        tensors = {t.name: gguf.dequantize(t.data, t.tensor_type).copy() for t in reader.tensors}
        return cls(keys, tensors)

    def write(self, path):
        return write_gguf(path, self.keys, [f32_tensor(*named) for named in self.tensors.items()])

    @property
    def prefix(self):
        return self.keys["general.architecture"] + "."

    def model_keys(self):
        return {k: v for k, v in self.keys.items() if k.startswith(self.prefix)}

    def changed(self, keys=None, tensors=None):
        """Keys are named without the architecture, unless they are general. None removes."""
        full = ("general.", "tokenizer.", "prism.")
        named = {k if k.startswith(full) else self.prefix + k: v for k, v in (keys or {}).items()}
        merged = self.keys | named, self.tensors | (tensors or {})
        return Contents(*({k: v for k, v in each.items() if v is not None} for each in merged))

    def with_model_keys(self, keys):
        others = {k: v for k, v in self.keys.items() if not k.startswith(self.prefix)}
        return Contents(others | keys, self.tensors)

    def shapes(self):
        """Padded to GGUF's four dimensions."""
        return {name: [1] * (4 - t.ndim) + list(t.shape) for name, t in self.tensors.items()}

    def digests(self):
        return {name: digest(name, values) for name, values in self.tensors.items()}


def digest(name, values):
    """Changes when any weight moves, but hardly when one is rounded differently."""
    factors = np.random.PCG64(zlib.crc32(name.encode())).random_raw(values.size) / 2**63 - 1
    return float(np.arcsinh(values.ravel().astype(np.float64)) @ factors)


def converter_record(name):
    """The keys, tensor shapes and digests that llama.cpp's converter wrote for a tiny model."""
    return json.loads(record_of(f"{name}.converted", "llama_cpp").tobytes())


def log_probabilities(logits):
    """As llama-perplexity saves them: the second half of the rows, less one, with a floor."""
    logits = logits[LENGTH // 2 : -1]
    lowered = logits - logits.max(axis=1, keepdims=True)
    return np.maximum(lowered, -16) - np.log(np.exp(lowered).sum(axis=1, keepdims=True))
