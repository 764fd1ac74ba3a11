"""A backend that runs models in ONNX's reference implementation, and exports a list of the layers.

quantmill target=npu-pow2 target.runtime=own_backend.Reference model.path=MODEL data.path=DATA
"""

import json

import onnx
from onnx.reference import ReferenceEvaluator

import quantmill


class Reference(quantmill.Backend):
    files = ("reference/layers.json",)

    def write_files(self, plan, folder, opset):
        layers = {name: operation.node.op_type for name, operation in plan.operations.items()}
        (folder / "reference/layers.json").write_text(json.dumps(layers, indent=1), encoding="utf-8")

    def check(self, model):
        for node in model.graph.all_nodes():
            if node.domain == "com.microsoft":
                yield node, "is an op that only ONNX Runtime has"

    def version(self):
        return f"ONNX's reference implementation {onnx.__version__}"

    def open(self, model, threads):
        # It has DequantizeLinear only from opset 19.
        proto = onnx.load(model)
        if max(item.version for item in proto.opset_import if not item.domain) < 19:
            proto = onnx.version_converter.convert_version(proto, 19)
        evaluator = ReferenceEvaluator(proto)
        return lambda feed: dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))
