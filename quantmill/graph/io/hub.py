"""Downloads a model's folder from Hugging Face: `hf://owner/repo`, with an optional revision and subfolder."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from quantmill.errors import InputError, first_line
from quantmill.settings.model_path import HUB_SCHEME

MANIFEST = "export.json"  # By which transformers opens an export.
COMPANIONS = (
    *("config.json", "generation_config.json", "genai_config.json", "chat_template.*", "LICENSE*"),
    *("tokenizer*.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    *(
        "preprocessor_config.json",
        "processor_config.json",
        "vocab.txt",
        "spiece.model",
        "sentencepiece*.model",
        "*.spm",
    ),
    *("normalizer.json", "modules.json", "*sentence*.json", "*_Pooling/config.json", MANIFEST),
)
# In the order of preference.
OPTIMUM_GRAPHS = ("decoder_model_merged.onnx", "model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx")


def download_folder(uri: str, patterns: Sequence[str] = COMPANIONS) -> Path:
    """Fetch the matching files into the hub's cache, and return the folder there."""
    import huggingface_hub
    from huggingface_hub.errors import GatedRepoError
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """Files that are in the cache already need no bar."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"delay": 2})

    repository, revision, subfolder = split_uri(uri)
    wanted = ["/".join([*subfolder, pattern]) for pattern in patterns]
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=wanted, tqdm_class=LateBar
        )
        return Path(folder, *subfolder)
    except GatedRepoError as error:
        raise InputError(
            f"{repository} is gated. Accept its terms on its page at Hugging Face, and set HF_TOKEN."
        ) from error
    except Exception as error:  # The hub's errors have no common base, and vary with its HTTP client.
        raise InputError(
            f"Cannot download {repository} from Hugging Face: {first_line(error)}. "
            "Check the name, the network and, for a private model, HF_TOKEN."
        ) from error


def companions(folder: Path) -> list[Path]:
    """Return the tokenizer's files, the configs and the licence."""
    return sorted({file for pattern in COMPANIONS for file in folder.glob(pattern) if file.is_file()})


def configs_beside(file: Path) -> Path:
    """Return the folder with a graph's tokenizer and configs. A published export keeps its graphs in onnx/."""
    is_nested = file.parent.name == "onnx" and not (file.parent / "config.json").is_file()
    return file.parents[is_nested]


def read_config(file: Path) -> dict[str, Any]:
    """A file that is absent is an empty config."""
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (OSError, TypeError, ValueError) as error:
        raise InputError(f"{file} cannot be read: {first_line(error)}. Export or download the model again.") from error


def folder_at_commit(uri: str) -> str:
    repository, _, subfolder = split_uri(uri)
    commit = download_folder(uri).parts[-1 - len(subfolder)]
    return "/".join([f"hf://{repository}@{commit}", *subfolder])


def split_uri(uri: str) -> tuple[str, str | None, list[str]]:
    parts = uri.removeprefix(HUB_SCHEME).strip("/").split("/")
    if len(parts) < 2 or ".." in parts:
        raise InputError(f"{uri} names no model. Write it as hf://owner/repo, or hf://owner/repo/path/file.onnx.")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    return repository, revision or None, parts[2:]
