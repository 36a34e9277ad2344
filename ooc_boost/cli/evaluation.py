"""The `eval` command."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict

from ooc_boost.cli.options import Command, CommandResult, add_settings, get_settings, parse_count
from ooc_boost.cli.scoring import add_scoring_arguments
from ooc_boost.cli.tables import format_share, format_table
from ooc_boost.params import TrainParams
lazy from ooc_boost.api.saved_model import SavedModel
lazy from ooc_boost.scoring.feature_shares import FeatureShares
lazy from ooc_boost.scoring.results import Evaluation, Scores

_MAX_FEATURES_SHOWN = 10
_MAX_OUTPUTS_SHOWN = 4


def _add_eval_arguments(parser: ArgumentParser) -> None:
    add_settings(parser, TrainParams, ("eval_metric",))
    add = parser.add_argument_group("What is compared").add_argument
    add("--by", metavar="COLUMN", help="Also give the metrics, and actual against predicted, by this column.")
    add(
        "--max-segments",
        type=parse_count,
        metavar="N",
        help="With more values than this, --by groups numbers into deciles, dates into periods, and rare "
        "texts into one segment. Default: 100.",
    )
    add("--baseline", metavar="MODEL", help="A second model to score on the same rows, in the same pass.")
    add_scoring_arguments(parser, "weight", "group", "drop_unlabelled")


def _run_eval(arguments: Namespace) -> CommandResult:
    result = SavedModel(arguments.model).evaluate(
        arguments.data,
        by=arguments.by,
        max_segments=arguments.max_segments,
        baseline=arguments.baseline,
        **get_settings(arguments),
    )
    lines = [*(f"{name} {value:.6g}" for name, value in result.metrics.items()), f"rows {result.rows}"]
    parts = ["\n".join(lines), _format_segments(result), _format_features(result.features)]
    return CommandResult(asdict(result), "\n\n".join(filter(None, parts)))


def _format_segments(result: Evaluation) -> str:
    """Format a line for each segment and one for all rows, if there are segments or a baseline."""
    if result.actual is None:
        return ""
    rows = [[segment.name or "''", *_format_scores(segment).values()] for segment in result.segments]
    totals = _format_scores(result)
    return format_table([[result.by or "", *totals], *rows, ["(all)", *totals.values()]])


def _format_scores(scores: Scores) -> dict[str, str]:
    """Return the cells of one line by their headings."""
    cells = {"rows": f"{scores.rows:,}"}
    means = {"actual": scores.actual, "predicted": scores.predicted, "baseline": scores.baseline_predicted}
    cells |= {name: f"{mean:.6g}" for name, mean in means.items() if isinstance(mean, float)}
    if isinstance(scores.predicted, dict) and len(scores.predicted) <= _MAX_OUTPUTS_SHOWN:
        cells |= {
            f"{name}[{output}]": f"{mean[output]:.4g}"
            for output in scores.predicted
            for name, mean in means.items()
            if isinstance(mean, dict)
        }
    for name, value in scores.metrics.items():
        cells[name] = f"{value:.6g}"
        if scores.baseline_metrics is not None:
            cells[f"baseline {name}"] = f"{scores.baseline_metrics[name]:.6g}"
            cells[f"{name} change"] = f"{value - scores.baseline_metrics[name]:+.3g}".replace("+nan", "nan")
    return cells


def _format_features(features: list[FeatureShares]) -> str:
    """Format the features that changed most, of those that have a share above 0."""
    shares = {
        feature.name: (
            feature.missing,
            feature.training_missing,
            feature.unmatched,
            feature.training_unmatched,
        )
        for feature in features
    }
    names = [name for name, values in shares.items() if any(values)]
    if not names:
        return ""
    rows = [[name, *map(format_share, shares[name])] for name in names[:_MAX_FEATURES_SHOWN]]
    table = format_table([["feature", "missing", "in training", "unmatched", "in training"], *rows])
    if hidden_count := len(names) - len(rows):
        return f"{table}\nand {hidden_count:,} more; --json lists all"
    return table


EVAL = Command(
    "eval",
    "Measure a model on labelled data, by segment or against another model.",
    (
        "eval m.json test/ --eval-metric auc --eval-metric logloss --json",
        "eval new.json test/ --baseline old.json --by country",
    ),
    _add_eval_arguments,
    _run_eval,
)
COMMANDS = [EVAL]
