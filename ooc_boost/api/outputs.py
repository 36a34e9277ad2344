"""The kinds of file that the public functions write, and the log of rounds."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

import xxhash

from ooc_boost.boosting.trainer import Round, format_scores
from ooc_boost.fileio.atomic_write import open_output, reserve_output
from ooc_boost.fileio.container import translate_write_errors
from ooc_boost.fileio.locations import Location
from ooc_boost.fileio.output_guard import OutputKind, validate_output
from ooc_boost.fileio.scratch_directory import create_scratch_directory
from ooc_boost.model.xgboost_format.saving import MODEL_FILE_PREFIXES
from ooc_boost.runtime.progress import print_to_stderr

MODEL_FILE = OutputKind.from_prefixes("model", *MODEL_FILE_PREFIXES)
LOG_FILE = OutputKind.from_prefixes("log", b'{"round":')
LAYOUT_FILE = OutputKind.from_prefixes("layout", b"# A shard layout from")
CODEC_TABLE_FILE = OutputKind.from_prefixes("codec table", b"what,codec,block_rows,")
_COMPLETE_LOG_LINE = re.compile(rb'\{"round": (\d+),.*\}\n')


@contextmanager
def lock_output(path: Location, kind: OutputKind, *, overwrite: bool) -> Iterator[None]:
    """Validate the output `path`, and keep other runs from writing it inside the context."""
    validate_output(path, kind, overwrite=overwrite)
    with ExitStack() as stack:
        with translate_write_errors(path):
            stack.enter_context(reserve_output(path))
        yield


def get_checkpoint_base(model: Location) -> Path:
    """Return the local path beside which the checkpoints of `model` are written."""
    if isinstance(model, Path):
        return model
    return create_scratch_directory() / f"{xxhash.xxh3_64_hexdigest(model.url.encode())}-{model.name[-64:]}"


class ScorePrinter:
    """A callback that prints the metrics of every `period`-th round on standard error."""

    def __init__(self, period: int) -> None:
        self._period = period

    def __call__(self, report: Round) -> None:
        if report.metrics and report.round % self._period == 0:
            print_to_stderr(f"Round {report.round}: {format_scores(report.metrics)}")


class RoundLogger:
    """A callback that writes a line of JSON for each round."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._is_truncated = False

    def __call__(self, report: Round) -> None:
        metrics = {name: value if math.isfinite(value) else None for name, value in report.metrics.items()}
        with translate_write_errors(self._path):
            if not self._is_truncated:
                self._truncate_log(report.round)
                self._is_truncated = True
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({**asdict(report), "metrics": metrics}) + "\n")

    def _truncate_log(self, first_round: int) -> None:
        """Keep the lines before `first_round`. A resumed run repeats the rounds after its checkpoint."""
        with open_output(self._path) as new_file, self._path.open("ab+") as old_file:
            if first_round == 1:
                return
            old_file.seek(0)
            for line in old_file:
                if (match := _COMPLETE_LOG_LINE.fullmatch(line)) and int(match[1]) < first_round:
                    new_file.write(line)
