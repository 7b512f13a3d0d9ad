"""Records what Hugging Face transformers makes of the test models. Needs torch and transformers.

cd tests && python -m families.record_transformers
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from families.tiny_models import TINY_MODELS, write_checkpoint
from families.whole_model import KEPT, RECORDS, TOKENS, kept
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from families import real_model


def as_granite(model):
    """MiniCPM's class is not in transformers, but Granite's has the same three scales."""
    c = model.config
    return model.changed(
        model_type="granite",
        embedding_multiplier=float(c["scale_emb"]),
        residual_multiplier=c["scale_depth"] / c["num_hidden_layers"] ** 0.5,
        logits_scaling=c["hidden_size"] / c["dim_model_base"],
        attention_multiplier=(c["hidden_size"] / c["num_attention_heads"]) ** -0.5,
    )


def without_mxfp4(model, weights):
    """transformers runs MXFP4 only on accelerators, so its own function widens the experts."""
    for name in [name.removesuffix("_blocks") for name in weights if name.endswith("_blocks")]:
        pair = [torch.from_numpy(weights.pop(name + part)) for part in ("_blocks", "_scales")]
        weights[name] = convert_moe_packed_tensors(*pair, dtype=torch.float32).numpy()
    config = {key: value for key, value in model.config.items() if key != "quantization_config"}
    return type(model)(model.architecture, model.layout, config)


def logits_of(folder, tokens):
    network, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    if any(loading.values()):
        raise ValueError(f"{folder.name} does not match its class: {loading}")
    with torch.no_grad():
        return network(torch.tensor(np.array([tokens]))).logits[0].numpy()


def record(model, folder):
    weights = model.weights()
    if model.architecture == "minicpm":
        model = as_granite(model)
    if "quantization_config" in model.config:
        model = without_mxfp4(model, weights)
    return kept(logits_of(write_checkpoint(model, folder, weights=weights), TOKENS))


def record_real():
    folder = real_model.cached_folder()
    if not folder:
        raise FileNotFoundError(f"download {real_model.REPOSITORY} first")
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(real_model.TEXT).input_ids
    logits = logits_of(folder, tokens)
    best = np.argsort(-logits, axis=1)[:, :KEPT]
    return {
        "real.tokens": np.array(tokens, np.int32),
        "real.best": best.astype(np.int32),
        "real.logits": np.take_along_axis(logits, best, axis=1),
    }


def main():
    with tempfile.TemporaryDirectory() as scratch:
        records = {name: record(model, Path(scratch, name)) for name, model in TINY_MODELS.items()}
    records |= record_real()
    np.savez_compressed(RECORDS / "transformers.npz", version=transformers.__version__, **records)


if __name__ == "__main__":
    main()
