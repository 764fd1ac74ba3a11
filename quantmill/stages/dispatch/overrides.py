"""Per-layer precision overrides."""

import glob
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase

import onnx_ir as ir

from quantmill.errors import InputError, suggest
from quantmill.graph.io.module_names import exporters_name
from quantmill.graph.nodes import name_of
from quantmill.graph.origins import source_name, source_op_type
from quantmill.settings import Override


def overridden(nodes: Sequence[ir.Node], overrides: Sequence[Override]) -> dict[ir.Node, str]:
    """Return the precision of each node that an override matches. A later override wins."""
    precisions: dict[ir.Node, str] = {}
    by_name = {glob.escape(name_of(node)): node for node in nodes} if overrides else {}
    split_off = defaultdict(list)
    for part in nodes if overrides else ():
        split_off[source_name(part)].append(part)
    for index, override in enumerate(overrides):
        node = by_name.get(override.name or "") if override.op_type is None else None  # A search writes thousands.
        matches = [node] if node is not None else _matching(nodes, override, f"overrides[{index}]")
        whole = (match for match in matches if override.op_type in (None, source_op_type(match)))
        parts = [part for match in whole for part in split_off[name_of(match)]]
        precisions |= dict.fromkeys(matches + parts, override.precision)
    return precisions


def _matching(nodes: Sequence[ir.Node], override: Override, key: str) -> list[ir.Node]:
    of_type = [node for node in nodes if override.op_type in (None, node.op_type, source_op_type(node))]
    if not of_type:
        near = suggest(str(override.op_type), sorted(node.op_type for node in nodes))
        raise InputError(f"{key} matches nothing: the model has no {override.op_type} op. {near}")
    pattern = override.name or "*"
    for named in (exporters_name, name_of):  # The first keeps the meaning of a pattern that is written for those.
        # Exporters put brackets in names, which a pattern would read as a set.
        if matches := [node for node in of_type if named(node) == pattern or fnmatchcase(named(node), pattern)]:
            break
    if not matches:
        is_module = any(name_of(node).startswith(f"{pattern}.") for node in of_type)
        near = f"For all of that module, give '{pattern}.*'." if is_module else suggest(pattern, map(name_of, of_type))
        raise InputError(f"{key} matches nothing: no {override.op_type or 'op'} is named '{pattern}'. {near}")
    return matches
