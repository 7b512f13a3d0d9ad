"""The benchmark's models and arithmetic. Nothing here depends on a timing."""

import json
import math
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import compare
import pytest
from shape_model import wanted_type, write_shape_model
from shapes import SHAPES, describe


def test_the_headline_shape_has_the_published_counts():
    shape = SHAPES["minicpm5-2b"]
    weights = describe(shape).weights
    assert sum(math.prod(weight.shape) for weight in weights.values()) == 2_516_756_480
    types = [wanted_type("Q6_K_XL", n, shape) if w.quantized else "F32" for n, w in weights.items()]
    assert Counter(types) == {"Q6_K": 189, "Q8_0": 107, "F32": 85}


def write_small(path, name):
    shape = SHAPES[name]
    small = replace(shape, layers=8, width=64, ff=64, vocabulary=512, expert_ff=32)
    return write_shape_model(path, replace(small, experts=shape.experts and 16), "Q4_K_M")


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_is_a_model(stoker, tmp_path, name):
    model = write_small(tmp_path / "model.gguf", name)
    report = json.loads(subprocess.check_output([stoker, "inspect", "--json", model]))
    assert report["problem"] is None


PEER = """#!{python}
import json, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
prompt, generated, repack = (int(flags[name]) for name in ("-p", "-n", "--repack"))
flash = flags["-fa"] == "on"
rows = [(prompt, 0, 10 + 10 * repack + flash), (0, generated, 4 - repack - flash)]
print(json.dumps([dict(n_prompt=p, n_gen=n, avg_ts=speed) for p, n, speed in rows if p or n]))
"""


@pytest.mark.unsanitized
def test_compare_takes_the_peers_best_setting_for_each_test(build, tmp_path):
    peer = tmp_path / "peer"
    peer.write_text(PEER.format(python=sys.executable))
    peer.chmod(0o755)
    model = write_small(tmp_path / "model.gguf", "llama-1b")
    flags = ["--build", build, "--peer", peer, "--json", "--rounds=2", "-t1", "-p8", "-n2"]
    result = json.loads(subprocess.check_output([sys.executable, compare.__file__, model, *flags]))
    prefill, decode = result["tests"]
    assert (prefill["peer"], prefill["peer_setting"]) == ([21, 21], "--repack 1 -fa on")
    assert (decode["peer"], decode["peer_setting"]) == ([4, 4], "--repack 0 -fa off")
    assert decode["ratio"] == pytest.approx(sum(decode["stoker"]) / 8)
    assert decode["share"] > 0
    compare.print_report(result)


def test_cost_counts_used_experts_and_no_lookups():
    sizes = {"token_embd": 1e6, "output": 1000, "blk.0.ffn_up_exps": 400, "blk.1.attn_k": 20}
    sizes["blk.1.ffn_up"] = 7
    model = {
        "architecture": "a",
        "metadata": {"a.expert_count": 8, "a.expert_used_count": 2},
        "needs": {"layers": 2},
        "tensors": [{"name": f"{k}.weight", "shape": [n, 2], "bytes": n} for k, n in sizes.items()],
    }
    assert compare.cost_per_token(model) == (2 * 2 * (100 + 20), 1000 + 100 + 20 + 7)
