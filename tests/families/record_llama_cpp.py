"""Records what llama.cpp's converter writes for the tiny models, and what llama.cpp computes from
those files. Also checks that it computes the same from the files that stoker writes. Needs torch.

cd tests && PYTHONPATH=../bench python -m families.record_llama_cpp SOURCE BINARIES STOKER
"""

import argparse
import importlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from families.tiny_models import TINY_MODELS, VOCABULARY, tokenizer_json, write_gguf
from families.whole_model import LENGTH, RECORDS, TOKENS, kept, row_errors


def convert(model, folder, path, tokenizer_keys):
    """The converter knows only published tokenizers, so it is given this one's keys."""
    gguf, conversion = (importlib.import_module(name) for name in ("gguf", "conversion"))
    tokenizer = tokenizer_json()
    known = len(tokenizer["model"]["vocab"]) + len(tokenizer["added_tokens"])
    tokenizer["model"]["vocab"] |= {f"[{token}]": token for token in range(known, VOCABULARY)}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))  # else it cuts Gemma's table

    kind = conversion.get_model_class(model.config["architectures"][0])
    kind.no_mtp = True
    # It reads Ling's config under the makers' names, which transformers would replace.
    config = dict(model.config) if model.architecture == "bailingmoe3" else None
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, path, hparams=config)
    converter = getattr(converter, "impl", converter)

    def set_vocab():
        writer = converter.gguf_writer
        adders = {str: writer.add_string, list: writer.add_array, bool: writer.add_bool}
        for key, value in tokenizer_keys.items():
            adders.get(type(value), writer.add_uint32)(key, value)

    converter.set_vocab = set_vocab
    converter.write()
    return path


def peer_log_probabilities(binaries, path):
    text, saved = path.with_suffix(".txt"), path.with_suffix(".logits")
    text.write_bytes(bytes(TOKENS.tolist()) * 2)
    exact = f"-c {LENGTH} -b {LENGTH} --chunks 1 -t 1 -fa off -ctk f32 -ctv f32 --no-escape"
    command = [binaries / "llama-perplexity", "-m", path, "-f", text, *exact.split()]
    subprocess.run([*command, "--kl-divergence-base", saved], check=True, capture_output=True)
    data = saved.read_bytes()[20:]  # after the magic and three counts
    assert (np.frombuffer(data, np.int32, LENGTH) == TOKENS).all()
    rows = np.frombuffer(data, np.uint16, offset=4 * LENGTH).reshape(-1, 4 + VOCABULARY)
    step, lowest = rows[:, :4].copy().view(np.float32).T
    return rows[:, 4:] * step[:, None] + lowest[:, None]


def record(name, arguments, scratch):
    files = importlib.import_module("families.gguf_files")
    model = TINY_MODELS[name]
    # llama.cpp expects certain tokens of a model that is named after Phi-3.
    ours = write_gguf(arguments.stoker, model, scratch / "ours.gguf")
    keys = {k: v for k, v in files.Contents.read(ours).keys.items() if k.startswith("tokenizer.")}
    theirs = convert(model, ours.with_suffix(".folder"), scratch / "theirs.gguf", keys)
    expected = peer_log_probabilities(arguments.binaries, theirs)
    error = row_errors(peer_log_probabilities(arguments.binaries, ours), expected).max()
    print(f"{name}: llama.cpp's results from the two files differ by {error:.1e}")
    assert error < 0.01

    contents = files.Contents.read(theirs)
    converted = {
        "keys": contents.model_keys(),
        "shapes": contents.shapes(),
        "digests": {tensor: round(digest, 4) for tensor, digest in contents.digests().items()},
    }
    text = np.frombuffer(json.dumps(converted).encode(), np.uint8)
    return {name: kept(expected), f"{name}.converted": text}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "binaries", "stoker"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    sys.path[:0] = [str(arguments.source), str(arguments.source / "gguf-py")]
    records = {}
    for name in TINY_MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            records |= record(name, arguments, Path(scratch))
    np.savez_compressed(RECORDS / "llama_cpp.npz", **records)


if __name__ == "__main__":
    main()
