"""What `inspect` shows of a model or a checkpoint."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ooc_boost.cli.options import CommandResult, parse_count
from ooc_boost.cli.tables import format_share, format_table
from ooc_boost.params import TrainParams
lazy from ooc_boost.api import Model
lazy from ooc_boost.api.checkpoints import is_checkpoint, load_checkpoint_model
lazy from ooc_boost.model.ensemble import format_label

_MEASURES = ("total_gain", "gain", "total_cover", "cover", "count")
_MAX_CLASSES_SHOWN = 20


def add_model_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("For a model").add_argument
    add("--by", default="total_gain", metavar="MEASURE", help=f"Rank features by {', '.join(_MEASURES)}.")
    add(
        "--top",
        type=parse_count,
        metavar="N",
        help="How many features to show. Default: 20, and all with --json.",
    )
    add("--tree", type=parse_count, metavar="N", help="Show this tree, counted from 0.")
    add("--depth", type=parse_count, metavar="N", help="Show only this many levels of the tree.")
    add("--plot-importance", metavar="FILE", help="Draw the importance to a .png, .svg or .pdf file.")
    add("--plot-curve", metavar="FILE", help="Draw the learning curve.")


def inspect_model(arguments: Namespace) -> CommandResult:
    path = Path(arguments.path)
    is_unfinished = is_checkpoint(path)
    if is_unfinished:
        model = load_checkpoint_model(path, arguments.memory)
    else:
        model = Model.load(arguments.path, memory=arguments.memory)
    top = 20 if arguments.top is None else arguments.top
    fields = model.summary(arguments.by, arguments.top if arguments.json else top)
    fields["checkpoint"] = is_unfinished
    if arguments.tree is not None:
        fields["tree"] = model.tree(arguments.tree, arguments.depth)
    if arguments.plot_importance:
        model.plot_importance(arguments.plot_importance, by=arguments.by, top=top)
    if arguments.plot_curve:
        model.plot_history(arguments.plot_curve)
    return CommandResult(fields, fields.get("tree") or _format_overview(fields, model.scores))


def _format_overview(fields: dict[str, Any], scores: dict[str, float]) -> str:
    classes = [format_label(label) for label in fields["classes"] or ()]
    settings = (
        f"{name} {','.join(f'{item:g}' for item in (value if isinstance(value, list) else [value]))}"
        for name, value in fields["objective_params"].items()
    )
    overview = {
        "objective": ", ".join([fields["objective"], *settings]),
        "classes": ", ".join(classes[:_MAX_CLASSES_SHOWN])
        + (", ..." if len(classes) > _MAX_CLASSES_SHOWN else ""),
        **{role: fields[role] for role in ("label", "weight", "group", "offset")},
        "absent": "zero" if fields["absent"] == "zero" else "",
        "rounds": f"{fields['rounds']:,}",
        "trees": f"{fields['trees']:,}, with {fields['leaves']:,} leaves and depth {fields['max_depth']}",
        "features": f"{fields['features_used']:,} used of {fields['features']:,}",
        **{name: f"{value:.6g}" for name, value in scores.items()},
        **_format_record(fields["training"]),
        "parameters": _format_params(fields["params"]),
        "checkpoint": "of an unfinished run; repeat its train command to resume" * fields["checkpoint"],
    }
    parts = [format_table([[name, value] for name, value in overview.items() if value], left_column_count=2)]
    features = fields["importance"]
    share_names = [name for name in ("missing", "unmatched") if any(feature[name] for feature in features)]
    if ranked := [
        [
            feature["name"],
            *(f"{feature[by]:.6g}" for by in _MEASURES),
            *(format_share(feature[name]) for name in share_names),
        ]
        for feature in features
    ]:
        parts.append(format_table([["feature", *_MEASURES, *share_names], *ranked]))
    return "\n\n".join(parts)


def _format_record(record: dict[str, Any] | None) -> dict[str, str]:
    if record is None:
        return {}
    notes = [
        f"ooc-boost {record['version']}",
        record["initial_rounds"] and f"continuing from round {record['initial_rounds']:,}",
        record["early_stopping_rounds"]
        and f"early stopping after {record['early_stopping_rounds']:,} rounds",
        record["folds"] and f"for one of {record['folds']} folds",
        record["custom_objective"] and "with a custom objective",
    ]
    return {
        "data": f"{record['rows']:,} rows, fingerprint {record['fingerprint']}",
        "trained by": ", ".join(filter(None, notes)),
    }


def _format_params(params: dict[str, Any]) -> str:
    """Format the parameters that are not at their default, and that the overview does not show already."""
    if not params:
        return ""
    shown_names = ("objective", "rounds", "label", "weight", "group", "offset", "absent")
    items = [
        f"{name}={json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"
        for name, value in params.items()
        if name not in shown_names and value != getattr(TrainParams, name, None)
    ]
    return " ".join(items) or "the defaults"
