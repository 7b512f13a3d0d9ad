"""A small trained model, which tests use if `stoker pull` or another client has downloaded it."""

import os
from pathlib import Path

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "<|im_start|>user\nWhy does a steam engine need 2 valves?<|im_end|>\n"
    "<|im_start|>assistant\nOne lets steam into the cylinder, and the other lets it out.<|im_end|>"
)


def cached_folder():
    caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    home = Path(os.environ.get("HF_HOME", caches / "huggingface"))
    hub = Path(os.environ.get("HF_HUB_CACHE", home / "hub"))
    snapshots = hub / f"models--{REPOSITORY.replace('/', '--')}" / "snapshots"
    return next((path.parent for path in snapshots.glob("*/model.safetensors")), None)
