"""Writes the samples of `benchmarks.tasks`, from the STS benchmark's sentences. Runs in the peers' environment."""

import argparse
import csv
import random
import shutil
from pathlib import Path

from speech import save_wav, spoken

_COUNTS = {"calib": (128, 160, 40), "eval": (100, 200, 100)}  # Recordings, texts and queries.
_CANDIDATES = 10
_SIMILAR = 3.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    arguments = parser.parse_args()
    with (arguments.data / "stsb" / "dev.csv").open(encoding="utf-8", newline="") as file:
        rows = list({row[0]: row for row in csv.reader(file) if row[0].isascii()}.values())
    random.Random(0).shuffle(rows)
    for own, (part, (recordings, texts, queries)) in zip((rows[::2], rows[1::2]), _COUNTS.items(), strict=True):
        (speech := arguments.work / "speech" / part).mkdir(parents=True, exist_ok=True)
        plain = [row[0] for row in own if not any(map(str.isdigit, row[0])) and len(row[0]) < 120][:recordings]
        for number, sentence in enumerate(plain):
            save_wav(spoken(sentence), speech / f"{number:04}.wav")
            (speech / f"{number:04}.txt").write_text(sentence, encoding="utf-8")
        (arguments.work / f"texts-{part}.txt").write_text("\n".join(row[0] for row in own[:texts]), encoding="utf-8")
        with (arguments.work / f"ranking-{part}.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("query", "passage", "relevance"), *_ranking(own, queries)])
    shutil.copytree(
        arguments.data / "librispeech",
        arguments.work / "speech" / "eval",
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )


def _ranking(rows: list[list[str]], count: int) -> list[tuple[str, str, int]]:
    """A sentence's paraphrase is relevant, and the others that share the most words with it are not."""
    table = []
    for query, paraphrase, _ in [row for row in rows if float(row[2]) >= _SIMILAR][:count]:
        words = set(query.lower().split())
        others = sorted(
            {row[1] for row in rows} - {paraphrase}, key=lambda text: (-len(words & {*text.lower().split()}), text)
        )
        table += [(query, paraphrase, 1), *((query, text, 0) for text in others[: _CANDIDATES - 1])]
    return table


if __name__ == "__main__":
    main()
