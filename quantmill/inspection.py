"""`quantmill inspect`: what a model holds, and what a target would do with it."""

import json
import shlex
from collections import Counter
from pathlib import Path

import onnx_ir as ir

from quantmill import ops
from quantmill.chat.source import open_chat
from quantmill.data.published import Published
from quantmill.graph import Interface, load_model, open_model
from quantmill.graph.analysis.operands import activation_indices, weight_indices
from quantmill.graph.io.hub import configs_beside
from quantmill.graph.io.model_folder import ModelFolder, is_chat_model, open_folder
from quantmill.graph.nodes import name_of
from quantmill.numerics import NumberFormat, Policy
from quantmill.pipeline.folder_inputs import exported_folder
from quantmill.quantization import OperationQuantizationConfig, Plan, Platform, State
from quantmill.settings import Settings, choice_names
from quantmill.settings.model_path import is_model_folder
from quantmill.stages.dispatch import dispatch

_DATA_FOR = {"tokenizer": "texts.txt", "sample_rate": "recordings/", "mean": "images/"}  # By a published setting.


def describe_model(path: str, settings: Settings, workspace: Path) -> str:
    if is_chat_model(path):
        return _describe_chat_model(path, settings)
    if is_model_folder(path) and (folder := open_folder(path, settings.model.trust)).generates:
        return _describe_seq2seq(path, folder, settings)
    graph: str | Path = path
    if is_model_folder(path):
        graph = (folder := exported_folder(path, settings.model.trust, workspace)).path / folder.graphs[0]
    source = open_model(graph, trust=settings.model.trust, workspace=workspace)
    model = load_model(source, probe=None, rewritten=settings.target.rewritten_ops)
    plan = dispatch(model, settings.target, settings.precision, settings.overrides)
    stored = sum(value.const_value.size for value in model.ir.graph.initializers.values() if value.const_value)
    sections = {
        f"{path}: {len(plan.platforms)} ops, {stored:,} parameters": model.notes,
        "Inputs": [str(spec) for spec in source.interface.inputs],
        "Outputs": [str(spec) for spec in source.interface.outputs],
        f"Ops on target={settings.target.name} at precision={settings.precision}": _op_rows(plan),
        "To start": _command(path, source.interface, Published(configs_beside(source.path)), settings),
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())


def _describe_chat_model(path: str, settings: Settings) -> str:
    chat = open_chat(path, settings.model.trust)
    kind = "a checkpoint" if chat.export is None else "a GenAI folder" if chat.export.is_genai else "an Optimum export"
    trust = " model.trust=true" if settings.model.trust else ""
    return (
        f"{path}: a chat model, as {kind} of {chat.size / 1e6:,.1f} MB, for up to {chat.context_length:,} tokens\n\n"
        f"To start\n  quantmill {shlex.quote(f'model.path={path}')}{trust} precision=w4\n"
        "  with data.path=texts.txt, if you have text like that which it will see"
    )


def _describe_seq2seq(path: str, folder: ModelFolder, settings: Settings) -> str:
    size, config = (
        sum(file.stat().st_size for file in folder.weights()),
        Published(folder.path).config("preprocessor_config.json"),
    )
    data = "recordings/" if "sampling_rate" in config else "images/" if config else "texts.txt"
    prefixes = Published(folder.path, generates=True).decoding(settings.data, Interface((), ())).get("prefixes", ())
    data += "".join(
        f"\n  for one of its tasks, add {shlex.quote(f'data.prefix={json.dumps(text)}')}" for text in prefixes
    )
    trust = " model.trust=true" if settings.model.trust else ""
    return (
        f"{path}: an encoder and a decoder, as {', '.join(folder.graphs) or 'a checkpoint'} of {size / 1e6:,.1f} MB\n\n"
        f"To start\n  quantmill {shlex.quote(f'model.path={path}')}{trust} data.path={data}"
    )


def _op_rows(plan: Plan) -> list[str]:
    order = list(Platform)
    rows = Counter(
        (order.index(plan.platforms[name_of(node)]), node.op_type, _treatment(plan, node))
        for node in plan.model.ir.graph.all_nodes()
    )
    width = max(len(op_type) for _, op_type, _ in rows)
    return [f"{count:>5} {op_type:<{width}}  {treatment}" for (_, op_type, treatment), count in sorted(rows.items())]


def _treatment(plan: Plan, node: ir.Node) -> str:
    operation = plan.operations.get(name_of(node))
    if operation is not None:
        return f"quantized: {_bit_widths(operation)}"
    kind = "exact" if plan.platforms[name_of(node)] is Platform.SHAPE else "float"
    fallback = "" if ops.is_native(node, plan.model.ir.opset_imports) else "; simulated by ONNX Runtime"
    return f"{kind}: {plan.reasons[name_of(node)]}{fallback}"


def _bit_widths(operation: OperationQuantizationConfig) -> str:
    sides = {
        "weights": [operation.inputs[index] for index in weight_indices(operation.node)],
        "inputs": [operation.inputs[index] for index in activation_indices(operation.node)],
        "outputs": list(operation.outputs),
    }
    used = {side: config for side, configs in sides.items() for config in configs if config.state is not State.FP32}
    return ", ".join(_described(config.policy, side) for side, config in used.items())


def _described(policy: Policy, side: str) -> str:
    kind = f"{policy.bits}-bit" if policy.format is NumberFormat.INTEGER else "float8"
    return f"{kind} {side}" + (f" in blocks of {policy.block_size}" if policy.block_size else "")


def _command(path: str, interface: Interface, published: Published, settings: Settings) -> list[str]:
    names = [spec.name for spec in interface.inputs]
    shape = (interface.inputs[0].shape or ()) if len(names) == 1 else ()
    taken = published.settings_for(settings.data, interface)[1]
    if found := next((path for name, path in _DATA_FOR.items() if name in taken), None):
        data, advice = f"data.path={found}", "which are preprocessed as the files beside the model say"
    elif "input_ids" in names:
        data, advice = "data.path=texts.txt data.tokenizer=OWNER/NAME", "with the model's Hugging Face tokenizer"
    elif len(shape) == 4 and {shape[1], shape[3]} & {1, 3}:
        data, advice = "data.path=images/", "with data.mean and data.std as in training, if not ImageNet's"
    else:
        data, advice = "data.path=samples.npz", f"with samples along axis 0 of arrays named {', '.join(names)}"
    trust = " model.trust=true" if settings.model.trust else ""
    target = settings.target.name + ("" if settings.target.name in choice_names("target") else ".yaml")
    choices = f"target={shlex.quote(target)} precision={settings.precision}"
    return [f"quantmill {shlex.quote(f'model.path={path}')}{trust} {data} {choices}", advice]
