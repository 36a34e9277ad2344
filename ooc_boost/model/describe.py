"""Model summaries and tree dumps, for `inspect`."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT
from ooc_boost.errors import InputError
from ooc_boost.model.ensemble import Ensemble, format_label
from ooc_boost.model.feature_importance import compute_importances
from ooc_boost.model.thresholds import narrow_thresholds
from ooc_boost.model.training_record import TrainingRecord
from ooc_boost.model.tree import Tree
from ooc_boost.model.value_format import format_value

_MAX_CATEGORIES_SHOWN = 12


def summarize_model(ensemble: Ensemble, by: str = "total_gain", top: int | None = None) -> dict[str, Any]:
    """Return a summary for strict JSON, with the `top` most important features, or all used ones."""
    schema = ensemble.schema
    features = compute_importances(ensemble, by)
    record = ensemble.training
    shares = record.counts.compute_shares() if record else {}
    importance = [
        asdict(feature)
        | dict(zip(("missing", "unmatched"), shares.get(feature.feature_id, (None, None)), strict=True))
        for feature in features[:top]
    ]
    fields = {
        "objective": ensemble.objective,
        "objective_params": ensemble.objective_params,
        "base_score": ensemble.base_score,
        "classes": ensemble.classes,
        "rounds": ensemble.n_rounds,
        "trees": len(ensemble.trees),
        "leaves": sum(len(tree.splits) + 1 for tree in ensemble.trees),
        "max_depth": max(map(compute_depth, ensemble.trees), default=0),
        "features": ensemble.n_features,
        "features_used": len(features),
        "categories": {
            schema.get_feature_name(feature_id): len(names)
            for feature_id, names in sorted(ensemble.vocabularies.items())
        },
        "label": schema.label,
        "weight": schema.weight,
        "group": schema.group,
        "offset": schema.offset,
        "absent": "zero" if schema.absent_is_zero else "missing",
        "importance": importance,
        "history": ensemble.history,
        "params": ensemble.params,
        "training": record and _summarize_record(record),
    }
    return {name: _to_strict_json(value) for name, value in fields.items()}


def _summarize_record(record: TrainingRecord) -> dict[str, Any]:
    fields = {name: value for name, value in vars(record).items() if name != "counts"}
    return {"rows": record.counts.row_count, **fields}


def _to_strict_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_strict_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def compute_depth(tree: Tree) -> int:
    """Return the number of splits on the longest path from the root."""
    depth = 0
    children = tree.left[:1]
    while len(children := children[children >= 0]):
        depth += 1
        children = tree.left[np.concatenate([children, children + 1])]
    return depth


def format_tree(ensemble: Ensemble, tree_index: int, max_depth: int | None = None) -> str:
    """Format one tree as an outline. Each line has the condition that leads to a node, then the node."""
    n_trees = len(ensemble.trees)
    if not 0 <= tree_index < n_trees:
        raise InputError(f"There is no tree {tree_index}. The model has {n_trees}, numbered from 0.")
    tree = ensemble.trees[tree_index]
    title = f"tree {tree_index}"
    if isinstance(levels := ensemble.objective_params.get("quantile_alpha"), tuple):
        title += f", quantile {levels[tree.output]:g}"
    elif ensemble.n_outputs > 1:
        label = ensemble.classes[tree.output] if ensemble.classes else tree.output
        title += f", class {_escape_unprintable(format_label(label))}"
    lines = []
    pending = [(0, 0, title, "")]
    while pending:
        node, depth, heading, indent = pending.pop()
        left = int(tree.left[node])
        statistic = f"leaf {tree.value[node]:+.6g}" if left < 0 else f"gain {tree.gain[node]:.6g}"
        is_truncated = left >= 0 and depth == max_depth
        ellipsis = " ..." if is_truncated else ""
        lines.append(f"{heading}  [node {node}: {statistic}, cover {tree.cover[node]:.6g}]{ellipsis}")
        if left >= 0 and not is_truncated:
            left_condition, right_condition = _format_conditions(ensemble, tree, node)
            pending.append((left + 1, depth + 1, f"{indent}`- {right_condition}", f"{indent}   "))
            pending.append((left, depth + 1, f"{indent}|- {left_condition}", f"{indent}|  "))
    return "\n".join(lines)


def _format_conditions(ensemble: Ensemble, tree: Tree, node: int) -> tuple[str, str]:
    """Return the conditions of the left and the right child of `node`."""
    feature = int(tree.feature_id[node])
    name = _escape_unprintable(ensemble.schema.get_feature_name(feature))
    if (codes := tree.categories.get(node)) is None:
        threshold = tree.threshold[node : node + 1]
        # A threshold beyond all finite values separates missing from present values.
        if abs(threshold[0]) >= np.finfo(np.float32).max and tree.default_left[node] == (threshold[0] < 0):
            missing = f"{name} is missing"
            present = f"{name} is present"
            return (missing, present) if tree.default_left[node] else (present, missing)
        is_large = abs(threshold[0]) >= FLOAT32_EXACT_LIMIT
        kind = ensemble.schema.columns[feature].kind if ensemble.schema.columns else "number"
        if kind == "date":  # Dates are whole days, so rounding up splits them identically.
            threshold = np.ceil(threshold)
        threshold_text = format_value(
            float((threshold if is_large else narrow_thresholds(threshold))[0]), kind
        )
        left, right = f"{name} < {threshold_text}", f"{name} >= {threshold_text}"
    else:
        vocabulary = ensemble.vocabularies.get(feature)
        names = [
            repr(vocabulary.names[code].decode(errors="replace")) if vocabulary else str(code)
            for code in codes[:_MAX_CATEGORIES_SHOWN]
        ]
        if len(codes) > len(names):
            names.append(f"and {len(codes) - len(names)} more")
        left, right = (f"{name} {relation} {{{', '.join(names)}}}" for relation in ("not in", "in"))
    return (f"{left} or missing", right) if tree.default_left[node] else (left, f"{right} or missing")


def _escape_unprintable(text: str) -> str:
    """Escape line breaks and terminal control characters."""
    return text if text.isprintable() else repr(text)
