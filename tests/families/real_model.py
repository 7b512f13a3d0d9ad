"""A small trained model, which tests use if `stoker pull` or another client has downloaded it."""

import os
from pathlib import Path

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "<|im_start|>user\nWhy does a steam engine need 2 valves?<|im_end|>\n"
    "<|im_start|>assistant\nOne lets steam into the cylinder, and the other lets it out.<|im_end|>"
)

# Found on import, before the tests get a cache folder of their own.
CACHES = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
HUB = Path(
    os.environ.get("HF_HUB_CACHE", Path(os.environ.get("HF_HOME", CACHES / "huggingface")) / "hub")
)


def cached_folder():
    snapshots = HUB / f"models--{REPOSITORY.replace('/', '--')}" / "snapshots"
    return next((path.parent for path in snapshots.glob("*/model.safetensors")), None)
