"""The `explain` command."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ooc_boost.cli.options import Command, CommandResult, get_settings, parse_count
from ooc_boost.cli.scoring import add_scoring_arguments
from ooc_boost.cli.tables import format_table
from ooc_boost.errors import InputError
lazy from ooc_boost.api.saved_model import SavedModel
lazy from ooc_boost.explanation.summary import ContributionSummary
lazy from ooc_boost.model.plots import create_figure, validate_plot_path

_DEFAULT_TOP = 20


def _add_explain_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--top",
        type=parse_count,
        metavar="N",
        help="How many features to show. Default: 20, and all with --json.",
    )
    add("--row", type=parse_count, metavar="N", help="Explain this row, counted from 0.")
    add(
        "--class",
        dest="output",
        metavar="NAME",
        help="The class or quantile, if the model has several outputs.",
    )
    add(
        "--plot-summary",
        metavar="FILE",
        help="Draw the top features' SHAP values to a .png, .svg or .pdf file.",
    )
    add("--plot-dependence", metavar="FILE", help="Draw one feature's SHAP values against its values.")
    add("--of", metavar="FEATURE", help="The feature for --plot-dependence. Default: the most important.")
    add("--plot-row", metavar="FILE", help="Draw the contributions in the row of --row, or in row 0.")
    add("--sample", type=parse_count, metavar="N", help="How many rows the plots show. Default: up to 2000.")
    add_scoring_arguments(parser)


def _validate_plot_arguments(arguments: Namespace) -> None:
    """Raise, before any data is read, if a plot cannot be written."""
    if arguments.of is not None and not arguments.plot_dependence:
        raise InputError("--of names the feature for --plot-dependence FILE. Give both.")
    if arguments.sample == 0:
        raise InputError("--sample must be 1 or more.")
    names = arguments.plot_summary, arguments.plot_dependence, arguments.plot_row
    paths = [Path(name) for name in names if name]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("Two plots have the same file name. Give each its own.")
    for path in paths:
        validate_plot_path(path)
        create_figure(1, 1)  # This raises if matplotlib is not installed.


def _run_explain(arguments: Namespace) -> CommandResult:
    _validate_plot_arguments(arguments)
    top = _DEFAULT_TOP if arguments.top is None else arguments.top
    listed_count = arguments.top if arguments.json else top
    has_row = arguments.row is not None or bool(arguments.plot_row)
    has_sample = bool(arguments.plot_summary or arguments.plot_dependence)
    has_means = has_sample or not has_row
    requests: list[tuple[int | None, int | None]] = [(1, arguments.row or 0)] if has_row else []
    if has_means:
        requests.append((arguments.sample if has_sample else 0, None))
    output = arguments.output
    summaries = SavedModel(arguments.model).compute_summaries(
        arguments.data, requests, output=output, feature=arguments.of, **get_settings(arguments)
    )
    results = []
    if has_means:
        results.append(_report_importance(summaries[-1], output, listed_count))
    if has_row:
        results.append(_report_row(summaries[0].describe_row(output=output), listed_count))
    if arguments.plot_summary:
        summaries[-1].plot_summary(arguments.plot_summary, top=top, output=output)
    if arguments.plot_dependence:
        summaries[-1].plot_dependence(arguments.plot_dependence, feature=arguments.of, output=output)
    if arguments.plot_row:
        summaries[0].plot_row(arguments.plot_row, top=top, output=output)
    fields = {key: value for result in results for key, value in result.fields.items()}
    return CommandResult(fields, "\n\n".join(result.text for result in results))


def _report_importance(summary: ContributionSummary, output: str | None, top: int | None) -> CommandResult:
    means = list(summary.importance(output).items())[:top]
    by_output = {name: summary.importance(name) for name in summary.output_names}
    importance = [
        {"feature": feature, "mean_abs_contrib": mean}
        | ({"by_output": {name: by_output[name][feature] for name in by_output}} if by_output else {})
        for feature, mean in means
    ]
    table = format_table([["feature", "mean |SHAP|"], *([feature, f"{mean:.6g}"] for feature, mean in means)])
    scope = "" if not by_output else ", summed over the outputs" if output is None else f", for {output}"
    return CommandResult(
        {"rows": summary.row_count, "importance": importance}, f"{table}\n\n{summary.row_count:,} rows{scope}"
    )


def _report_row(description: dict[str, Any], top: int | None) -> CommandResult:
    shown = description["contribs"][:top]
    others = description["contribs"][len(shown) :]
    others_total = sum(item["contrib"] for item in others)
    rows = [
        ["feature", "value", "SHAP"],
        *([item["feature"], item["value"], f"{item['contrib']:+.6g}"] for item in shown),
        *([[f"({len(others):,} more)", "", f"{others_total:+.6g}"]] if others else []),
        ["(bias)", "", f"{description['bias']:+.6g}"],
        ["(margin)", "", f"{description['margin']:+.6g}"],
    ]
    scope = "" if description["output"] is None else f", for {description['output']}"
    return CommandResult(
        description | {"contribs": shown, "other_contribs": others_total},
        f"{format_table(rows, left_column_count=2)}\n\nrow {description['row']}{scope}",
    )


EXPLAIN = Command(
    "explain",
    "Rank a model's features by their SHAP values on data, or explain one row.",
    (
        "explain m.json test/ --plot-summary summary.png",
        "explain m.json test/ --plot-dependence age.png --of age",
        "explain m.json test/ --row 17 --plot-row row.png",
    ),
    _add_explain_arguments,
    _run_explain,
)
COMMANDS = [EXPLAIN]
