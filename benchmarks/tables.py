"""The tables of the docs, each from one result file."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.models import ALL_MODELS, MODELS, TOOLS
from benchmarks.processes import Record

_SCORE, _SQNR, _SMALLER, _SPEED = "{float_score:.1f} → {score:.1f}", "{sqnr_db:.1f}", "{smaller:.2f}", "{speed:.2f}"
# A field of the peer comparison: its heading, its format, and its name among a peer's wins.
_COMPARED = {
    "score": ("Score", "{score:,.1f}", "score"),
    "sqnr_db": ("SQNR, dB", _SQNR, "SQNR"),
    "smaller": ("Smaller", _SMALLER, "size"),
    "speed": ("Speed", _SPEED, "speed"),
    "seconds": ("Seconds", "{seconds:.0f}", "time"),
    "peak_mb": ("Peak MB", "{peak_mb:,.0f}", "memory"),
}


@dataclass(frozen=True)
class Table:
    file: str
    columns: Mapping[str, str]  # A format string for each heading. The cell is empty if the row lacks a field of it.
    derive: Callable[[list[Record]], list[Record]] = list  # Chooses rows, and adds the fields that follow from others.

    def markdown(self, stored: list[Record]) -> str:
        rows = [row | _titles(row) for row in self.derive(stored)]
        columns = {name: form for name, form in self.columns.items() if any(_cell(form, row) for row in rows)}
        lines, previous = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"], None
        for row in rows:
            first, *rest = (_cell(form, row) for form in columns.values())
            lines.append(f"| {' | '.join(['' if first == previous else first, *rest])} |")
            previous = first
        parts = ["\n".join(lines), "\n".join(_failure(row) for row in rows if "failed" in row), *_conditions(rows)]
        return "\n\n".join(filter(None, parts))


def _titles(row: Record) -> Record:
    titles = {"title": ALL_MODELS[row["model"]].title} if "model" in row else {}
    return titles | ({"tool": TOOLS.get(row["tool"], row["tool"])} if "tool" in row else {})


def _cell(form: str, row: Record) -> str:
    try:
        return form.format(**row).replace("|", "\\|")
    except KeyError:
        return ""


def _failure(row: Record) -> str:
    return f"- {row['title']}: {row.get('tool') or row['file']} failed {row['failed']}."


def _conditions(rows: Sequence[Record]) -> list[str]:
    """One sentence for each set of conditions. If there are several, each names its rows."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        name = " ".join(filter(None, [row.get("title"), row.get("experiment"), row.get("file")]))
        names[_sentence(row["conditions"])][name] = None
    return [f"*{', '.join(named)}: {text}*" if len(names) > 1 else f"*{text}*" for text, named in names.items()]


def _sentence(measured: Record) -> str:
    machine = [measured["processor"]]
    if threads := measured["threads"]:
        machine.append(f"{threads} thread{'s' * (threads > 1)}")
    if limit := measured["omp_num_threads"]:
        machine.append(f"OMP_NUM_THREADS={limit}")
    versions = ", ".join(f"{name} {number}" for name, number in measured["versions"].items())
    return "; ".join(filter(None, [measured["settings"], ", ".join(machine), versions])) + "."


def _compared(is_main: bool) -> Table:
    def derive(stored: list[Record]) -> list[Record]:
        rows = [row for row in stored if MODELS[row["model"]].is_main == is_main]
        ours = {row["model"]: row for row in rows if row["tool"] == "quantmill"}
        return [row | {"details": _details(row), "wins": _wins(row, ours.get(row["model"]))} for row in rows]

    columns = {"Model": "{title} ({details})", "Tool": "{tool}", **{name: form for name, form, _ in _COMPARED.values()}}
    return Table("compare", columns | {"Interface": "{interface}", "Beats quantmill in": "{wins}"}, derive)


def _details(row: Record) -> str:
    score = f"float {MODELS[row['model']].score} {row['float_score']:.1f}; " if "float_score" in row else ""
    return f"{score}{row['calibration']} / {row['evaluation']:,} samples"


def _wins(peer: Record, ours: Record | None) -> str:
    """Name the columns in which the peer's printed figure is the better one."""
    if "failed" in peer or ours is None:
        return "(failed)" * ("failed" in peer)
    if "failed" in ours:
        return "**all**"
    lower = {"seconds", "peak_mb", *["score"] * (MODELS[peer["model"]].score == "perplexity")}
    wins = [
        label
        for field, (_, form, label) in _COMPARED.items()
        if field in peer and field in ours and _cell(form, peer) != _cell(form, ours)
        if (peer[field] < ours[field]) == (field in lower)
    ]
    return f"**{', '.join(wins)}**" if wins else ""


def _low_bits(device: str) -> Table:
    def derive(stored: list[Record]) -> list[Record]:
        """A run's `score` is that of its last stage, which is training if there was any."""
        return [row | {"withdrawn": " (training withdrawn)" * row["is_withdrawn"]} for row in stored]

    columns = {
        "Model": "{title}",
        "Experiment": "`{experiment}`",
        "Float": "{float_score:.1f}",
        "Calibrated": "{calibrated_score:.1f}, {calibrated_db:.1f} dB",
        "Refined": "{refined_score:.1f}, {refined_db:.1f} dB",
        "Final": "{score:.1f}, {sqnr_db:.1f} dB{withdrawn}",
        "Smaller": _SMALLER,
        "Speed": "{speed:.2f} of {speed_of}",
        "Minutes": "{minutes:.1f}",
    }
    return Table(f"low_bits_{device}", columns, derive)


def _step(device: str) -> Table:
    columns = {"Step": "{step}", "ms": "{ms:,.0f}", "Time over float": "{time_ratio:.2f}"}
    columns |= {"Peak MB": "{peak_mb:,.0f}", "Memory over float": "{memory_ratio:.2f}", "Op calls": "{op_calls}"}
    return Table(f"step_{device}", columns)


def _headline(stored: list[Record]) -> list[Record]:
    ours = (row for row in stored if row["tool"] == "quantmill" and MODELS[row["model"]].is_main)
    return [row | {"score_name": MODELS[row["model"]].score} for row in ours]


TABLES = {
    "headline": Table(
        "compare",
        {
            "Model": "{title}",
            "Score, float → INT8": "{score_name} " + _SCORE,
            "SQNR": "{sqnr_db:.1f} dB",
            "Smaller": "{smaller:.1f}x",
            "Faster": "{speed:.1f}x",
        },
        _headline,
    ),
    "saturation": Table(
        "saturation",
        {
            "Model": "{title}",
            "Score": _SCORE,
            "SQNR, dB": _SQNR,
            "Full range with VNNI, dB": "{full_range_db:.1f}",
            "Full range without VNNI, dB": "{saturated_db:.1f}",
            "Smaller": _SMALLER,
            "Speed": _SPEED,
            "Speed over full range": "{speed_over_full_range:.2f}",
        },
    ),
    "compare-main": _compared(is_main=True),
    "compare-others": _compared(is_main=False),
    "resnet18": Table(
        "resnet18",
        {
            "Tool": "{tool}",
            "Top-1": _SCORE,
            "SQNR, dB": "{sqnr_db:.2f}",
            "Smaller": _SMALLER,
            "Speed": _SPEED,
            "Speed over the peer": "{speed_over_peer:.2f}",
            "Float Convs": "{float_convs}",
        },
    ),
    "draws": Table("draws", {"Seed": "{seed}", "Top-1": _SCORE, "SQNR, dB": _SQNR}),
    "small-graphs": Table(
        "small_graphs",
        {
            "Graph": "{graph}",
            "Smaller": _SMALLER,
            "Integer share, %": "{integer_share:.0f}",
            "Speed": "{ours:.2f}",
            "ONNX Runtime static": "{ort_static:.2f}",
            "ONNX Runtime dynamic": "{ort_dynamic:.2f}",
        },
    ),
    "targets": Table(
        "targets",
        {
            "Model": "{title}",
            "Target": "`{file}`",
            "Score": _SCORE,
            "SQNR, dB": _SQNR,
            "Smaller": _SMALLER,
            "Integer share, %": "{integer_share:.1f}",
        },
    ),
    "qnn": Table(
        "qnn",
        {
            "Model": "{title}, `{precision}`",
            "Tool": "{tool}",
            "Samples in HTP": "{samples}",
            "Score in HTP": _SCORE,
            "SQNR in HTP, dB": _SQNR,
            "Score on the CPU": "{cpu_float_score:.1f} → {cpu_score:.1f}",
            "SQNR on the CPU, dB": "{cpu_sqnr_db:.1f}",
            "Smaller": _SMALLER,
        },
    ),
    "runtimes": Table(
        "runtimes",
        {
            "File": "`{file}`",
            "Model": "{title}",
            "Score": _SCORE,
            "SQNR, dB": _SQNR,
            "Smaller": _SMALLER,
            "Integer share, %": "{integer_share:.1f}",
            "Ops kept in float32": "{float32_ops:.0f}",
            "Speed": "{speedup:.2f}",
        },
    ),
    "against-nncf": Table(
        "against_nncf",
        {
            "Model": "{title}",
            "Tool": "{tool}",
            "Score": "{score:.1f}",
            "SQNR, dB": _SQNR,
            "Speed": _SPEED,
            "Speed over NNCF": "{speed_over_peer:.2f}",
        },
    ),
    "low-bits-cpu": _low_bits("cpu"),
    "low-bits-cuda": _low_bits("cuda"),
    "chat": Table(
        "chat",
        {
            "Model": "{name}",
            "File": "{file}",
            "MB": "{mb:.1f}",
            "KL, WikiText-2": "{wikitext_kl:.3f}",
            "Same top token, %": "{wikitext_same:.1f}",
            "Perplexity": "{wikitext_float_ppl:.2f} → {wikitext_ppl:.2f}",
            "KL, other text": "{other_kl:.3f}",
            "Prefill, tokens/s": "{prefill:.0f}",
            "Decoding, tokens/s": "{decode:.1f}",
            "Decoding over k_quant": "{decode_ratio:.2f}",
            "Minutes": "{minutes:.1f}",
            "Peak GB": "{peak_gb:.2f}",
        },
    ),
    "chat-scale": Table(
        "chat_scale",
        {
            "Blocks": "{blocks}",
            "Parameters": "{billions:.2f}B",
            **{
                f"`{stage}`": f"{{{stage}_cpu_seconds:.0f}} s, {{{stage}_peak_gb:.1f}} GB"
                for stage in ("build", "sample", "quantize", "write")
            },
        },
    ),
    "recipes": Table(
        "recipes", {"Recipe": "{recipe}", "Top-1": "{score:.1f}", "SQNR, dB": _SQNR, "Minutes": "{minutes:.1f}"}
    ),
    "step-cpu": _step("cpu"),
    "step-cuda": _step("cuda"),
    "search-gates": Table(
        "search_gates",
        {
            "Model": "{title}",
            "Gate, dB": "{gate_db:.1f}",
            "SQNR, dB": "{sqnr_db[0]:.1f} → {sqnr_db[1]:.1f}",
            "Speed": "{speedup[0]:.2f} → {speedup[1]:.2f}",
            "Smaller": "{size_ratio[0]:.2f} → {size_ratio[1]:.2f}",
            "Layers changed": "{changed_layers:.0f}",
            "Time, in default runs": "{time_ratio:.1f}",
        },
    ),
    "search-nncf": Table(
        "search_nncf",
        {
            "Model": "{title}",
            "Tool": "{tool}",
            "Score": _SCORE,
            "SQNR, dB": _SQNR,
            "Speed": _SPEED,
            "Seconds": "{seconds:.0f}",
        },
    ),
    "search-random": Table(
        "search_random",
        {
            "Model": "{title}",
            "Gate, MB": "{gate_mb:.2f}",
            "Searched, MB": "{size_mb:.2f}",
            "Searched, dB": "{sqnr_db:.2f}",
            "Best random, dB": "{best_db:.2f}",
            "Median random, dB": "{median_db:.2f}",
        },
    ),
    "speed": Table(
        "speed",
        {
            "Model": "{title}",
            "Calibration": "`{calibration}`",
            "Refine": "`{refine}`",
            "Peer": "{tool}",
            "Floor, s": "{floor:.1f}",
            "quantmill, s": "{ours:.1f}",
            "Peer, s": "{peer:.1f}",
            "Runs": "{runs}",
        },
    ),
    "scaling-data": Table("scaling_data", {"Data": "{form}", "Samples": "{samples:,}", "Peak MB": "{peak_mb:,.0f}"}),
    "scaling-nodes": Table(
        "scaling_nodes",
        {
            "Nodes": "{nodes:,}",
            "Seconds": "{seconds:.1f}",
            "Of those, opening sessions": "{opening_seconds:.1f}",
            "Processor time a node, ms": "{cpu_ms_a_node:.1f}",
        },
    ),
    "large-model": Table(
        "large_model",
        {
            "Model": "{name}",
            "Model, GB": "{size_gb:.2f}",
            "SQNR, dB": _SQNR,
            "Peak GB": "{peak_gb:.2f}",
            "Beyond the model, GB": "{beyond_gb:.2f}",
        },
    ),
    "verification": Table(
        "verification",
        {
            "Model": "{title}",
            "Run, s": "{seconds:.0f}",
            "Verification and report, s": "{verifying:.0f}",
            "Share": "{share:.0%}",
            "Of those, running the two files, s": "{inference:.0f}",
        },
        lambda stored: [row | {"share": row["verifying"] / row["seconds"]} for row in stored],
    ),
    "tasks": Table(
        "tasks",
        {
            "Model": "{task}",
            "File": "{file}",
            "Score": "{measure} {score:.1f}",
            "Agreement": "{agreement:.1f}",
            "MB": "{mb:.3g}",
            "Speed": _SPEED,
            "Seconds": "{seconds:.0f}",
        },
    ),
    "busy-machine": Table(
        "busy_machine",
        {
            "Threads": "{threads}",
            "ms a call": "{ms}",
            "Idle": "{idle:.2f}",
            "Busy, by wall time": "{wall[0]:.2f} to {wall[1]:.2f}",
            "Busy, quantmill": "{trusted[0]:.2f} to {trusted[1]:.2f}",
            "Not trusted": "{untrusted} of {timings}",
        },
    ),
    "overhead": Table(
        "overhead", {"Run": "{run}", "Seconds": "{seconds:.2g}", "Processor time, s": "{cpu_seconds:.2g}"}
    ),
    "sweep": Table("sweep", {"Run": "{run}", "Seconds": "{seconds:.0f}", "Statistics passes": "{passes:.0f}"}),
    "killing": Table(
        "killing",
        {
            "Event": "{event}",
            "Trials": "{trials}",
            "Same bytes": "{same_bytes}",
            "No finished stage repeated": "{none_repeated}",
            "No process left": "{no_process_left}",
            "No run left RUNNING": "{no_run_left}",
        },
    ),
}
