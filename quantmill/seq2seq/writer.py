"""Puts the quantized graphs into a folder like the source's, with its tokenizer and configs."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from quantmill.graph import save_onnx
from quantmill.graph.io.hub import MANIFEST
from quantmill.graph.io.merged_decoder import merge_decoders
from quantmill.graph.io.model_folder import CACHED_STEP, FIRST_STEP, MERGED, ModelFolder
from quantmill.graph.io.reader import read_model
from quantmill.output_ownership import ARRAYS, ENCODINGS, EXTRA_DIGESTS
from quantmill.quantization.encodings_file import CHAT_ENCODINGS_FORMAT
from quantmill.stages.export import MODEL_FILE
from quantmill.storage import file_digest, json_digest, write_versioned_json

PLANS = "encodings"  # The subfolder with each graph's own encodings.json.


def write_folder(source: ModelFolder, exports: Mapping[str, Path], target: str, path: Path) -> ModelFolder:
    """`exports` has the folder of each graph's export, by its file name."""
    for name in source.graphs:
        (file := path / name).parent.mkdir(exist_ok=True)
        if file.name == MERGED:
            first, cached = (read_model(exports[step] / MODEL_FILE) for step in (FIRST_STEP, CACHED_STEP))
            save_onnx(merge_decoders(first, cached, like=read_model(source.path / name).graph.inputs), file)
        elif (exports[file.name] / f"{MODEL_FILE}.data").exists():  # A graph holds the name of its data.
            save_onnx(read_model(exports[file.name] / MODEL_FILE), file, single_file_limit=0)
        else:
            shutil.copyfile(exports[file.name] / MODEL_FILE, file)
        if MANIFEST in source.companions():
            Path(f"{file}.data").touch()  # transformers asks for it, even if the graph does not.
    plans = {
        f"{PLANS}/{Path(graph).stem}/{name}": folder / name
        for graph, folder in exports.items()
        for name in (ENCODINGS, ARRAYS)
    }
    for name, file in (source.companions() | plans).items():
        if file.is_file():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, path / name)
    digests = {
        file.relative_to(path).as_posix(): file_digest(file) for file in sorted(path.rglob("*")) if file.is_file()
    }
    plan = json_digest([digest for name, digest in digests.items() if name in plans])
    content = {
        "graphs": source.graphs,
        "target": target,
        "plan_sha256": plan,
        "model_sha256": None,
        EXTRA_DIGESTS: digests,
    }
    write_versioned_json(path / ENCODINGS, CHAT_ENCODINGS_FORMAT, content)
    return ModelFolder(path, source.graphs)


def served_bytes(folder: ModelFolder) -> int:
    """Of the graphs that a runtime loads. Beside a merged decoder, the other two are spare."""
    graphs = [
        name for name in folder.graphs if not folder.graph(MERGED) or Path(name).name not in (FIRST_STEP, CACHED_STEP)
    ]
    return sum(file.stat().st_size for file in ModelFolder(folder.path, tuple(graphs)).weights())
