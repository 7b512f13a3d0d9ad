"""Compiles an IR, and prints as JSON how often each kind of kernel occurs in the result.

    list_kernels.py MODEL.xml DEVICE [KEY=VALUE]...

A product is listed with the type of its weights, as in "FullyConnected i8".
"""

import json
import sys
from collections import Counter

sys.modules["openvino_telemetry"] = None  # importing OpenVINO would send a usage event

import openvino  # noqa: E402


def kind(operation):
    facts = {key: fact.astype(str) for key, fact in operation.get_rt_info().items()}
    name = facts["layerType"]
    if "weights_precision" in facts:  # the GPU plugin's
        return f"{name} {facts['weights_precision']}"
    if name in ("FullyConnected", "GatherMatmul") and operation.get_input_size() > 1:
        return f"{name} {operation.get_input_element_type(1).to_string()}"
    return name


def main(path, device, *settings):
    properties = dict(setting.split("=", 1) for setting in settings)
    compiled = openvino.Core().compile_model(path, device, properties)
    print(json.dumps(Counter(map(kind, compiled.get_runtime_model().get_ordered_ops()))))


if __name__ == "__main__":
    main(*sys.argv[1:])
