"""The commands that write predictions."""

from argparse import ArgumentParser, Namespace

from ooc_boost.cli.options import (
    Command,
    CommandResult,
    add_overwrite,
    get_settings,
    parse_count,
)
from ooc_boost.cli.scoring import add_scoring_arguments
lazy from ooc_boost.api.saved_model import SavedModel


def _add_predict_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--output", required=True, metavar="FILE", help="A .csv, .tsv or .parquet file to write."
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="Copy a column, such as an id. Repeatable.",
    )
    parser.add_argument("--margin", action="store_true", help="Write raw margins.")
    parser.add_argument(
        "--leaves", action="store_true", help="Write the leaf that each row reaches in each tree."
    )
    parser.add_argument(
        "--contribs", action="store_true", help="Also write each feature's SHAP value, and the bias."
    )
    parser.add_argument(
        "--dense-contribs",
        action="store_true",
        help="Like --contribs, with a column for each used feature even if the model is wide and sparse.",
    )
    parser.add_argument(
        "--top-contribs",
        type=parse_count,
        default=0,
        metavar="N",
        help="Also write the N features with the largest absolute SHAP values in each row.",
    )
    parser.add_argument(
        "--no-escape-formulas",
        dest="escape_formulas",
        action="store_false",
        help="Write text such as =1+1 to CSV as it is. A spreadsheet that opens the file will run it.",
    )
    add_overwrite(parser)
    add_scoring_arguments(parser)


def _run_predict(arguments: Namespace) -> CommandResult:
    row_count = SavedModel(arguments.model).predict_to_file(
        arguments.data,
        arguments.output,
        keep=arguments.keep,
        margin=arguments.margin,
        leaves=arguments.leaves,
        contribs=arguments.contribs,
        dense_contribs=arguments.dense_contribs,
        top_contribs=arguments.top_contribs,
        escape_formulas=arguments.escape_formulas,
        overwrite=arguments.overwrite,
        **get_settings(arguments),
    )
    return CommandResult(
        {"output": arguments.output, "rows": row_count}, f"Wrote {row_count:,} rows to {arguments.output}."
    )


PREDICT = Command(
    "predict",
    "Write a model's predictions, in the order of the input.",
    (
        "predict m.json new/ --output scores.parquet --keep id",
        "predict m.json test.libsvm --output margins.csv --margin",
        "predict m.json new/ --output reasons.csv --keep id --top-contribs 3",
    ),
    _add_predict_arguments,
    _run_predict,
)
COMMANDS = [PREDICT]
