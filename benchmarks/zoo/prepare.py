"""Fetch or export real models, each with samples and the quantmill arguments that take it through a run.

    pip install -r benchmarks/requirements.txt    # in an environment of its own
    python benchmarks/zoo/prepare.py --work DIR --data DATA [names...]

Each model gets DIR/<name>/model.onnx and DIR/<name>/arguments.json, a list of command-line overrides. A model.onnx
that is already there is kept. DATA holds imagenet/, sst2/, stsb/ and wikitext2/.

Photos and text are real. Two kinds of sample are synthetic: speech is SST-2 sentences spoken by a Piper voice, and the
OCR images are SST-2 sentences rendered with Pillow. Magika reads files of this Python installation.
"""

import argparse
import json
import sys
import traceback
from pathlib import Path

import language
import shipped
import speech
import vision
from entry import Entry

MODELS = vision.MODELS | language.MODELS | speech.MODELS | shipped.MODELS


def as_override(key: str, value: object) -> str:
    """Quote paths, in which Hydra would otherwise read commas and brackets as syntax."""
    text = json.dumps(str(value), ensure_ascii=False) if isinstance(value, Path) else str(value).replace(" ", "")
    return f"{key}={text}"


def prepare(name: str, work: Path, data: Path) -> None:
    entry = Entry(work / name, data)
    entry.folder.mkdir(parents=True, exist_ok=True)
    settings = {"model.path": entry.model} | MODELS[name](entry)
    arguments = [as_override(key, value) for key, value in settings.items()]
    (entry.folder / "arguments.json").write_text(json.dumps(arguments, indent=1) + "\n", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True, help="where the models and their samples go")
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("names", nargs="*", help=f"by default all: {', '.join(MODELS)}")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in MODELS]:
        parser.error(f"unknown model {unknown[0]}; choose from {', '.join(MODELS)}")
    if missing := [name for name in ("imagenet", "sst2", "stsb", "wikitext2") if not (options.data / name).is_dir()]:
        parser.error(f"{options.data} has no folder {missing[0]}")
    failed = []
    for name in options.names or MODELS:
        try:
            prepare(name, options.work.resolve(), options.data.resolve())
            print(f"{name}: ready", flush=True)
        except Exception:  # One download that fails should not cost the others.
            traceback.print_exc()
            failed.append(name)
    if failed:
        print(f"Not prepared: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
