"""Models on Hugging Face, named as hf://owner/repo/path/file.onnx."""

from pathlib import Path

from quantmill.errors import InputError, first_line, suggest
from quantmill.graph.io import validation

SCHEME = "hf:/"  # One slash, so that a name which went through pathlib still counts.


def download(uri: str) -> Path:
    """Fetch the file and its external data into the hub's cache, and return its path there."""
    parts = uri.removeprefix(SCHEME).strip("/").split("/")
    if len(parts) < 3 or ".." in parts:
        raise InputError(f"{uri} names no file. Write it as hf://owner/repo/path/file.onnx.")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    if not parts[-1].lower().endswith((".onnx", ".pt2")):
        raise InputError(f"{uri} is not an .onnx file. Name one in that repository, or export the model to ONNX.")
    path = _fetch(repository, "/".join(parts[2:]), revision or None)
    if path.suffix.lower() == ".onnx":
        commit = path.parents[len(parts) - 3].name  # The weights must be of the same commit as the graph.
        for location in validation.external_locations(validation.read_proto(path), uri):
            _fetch(repository, "/".join([*parts[2:-1], Path(location).as_posix()]), commit)
    return path


def _fetch(repository: str, file: str, revision: str | None) -> Path:
    try:
        import huggingface_hub
    except ImportError as error:
        raise InputError("hf:// models need one more package. Run `pip install huggingface_hub`.") from error
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # The hub's errors have no common base, and vary with its HTTP client.
        if advice := _other_files(repository, file, revision):
            raise InputError(f"{repository} on Hugging Face has no file {file}. {advice}") from error
        advice = "Check the name, the network and, for a private model, HF_TOKEN."
        raise InputError(
            f"Cannot download {file} from {repository} on Hugging Face: {first_line(error)}. {advice}"
        ) from error


def _other_files(repository: str, file: str, revision: str | None) -> str:
    import huggingface_hub

    try:
        names = [name for name in huggingface_hub.list_repo_files(repository, revision=revision) if ".onnx" in name]
    except Exception:
        return ""
    return suggest(file, names) if names and file not in names else ""
