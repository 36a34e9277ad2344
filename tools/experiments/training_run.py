"""One metered run of `ooc-boost train`, at the benchmarks' depth and eta."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools.bench import meter


@dataclass(frozen=True)
class TrainingRun:
    log: list[dict[str, float]]  # a line for each round
    usage: dict[str, float]
    trees: Any


def train(
    data: Path, rounds: int, *flags: str, wrapper: Sequence[str | Path] = (), check: bool = True
) -> TrainingRun:
    """`wrapper` is a program that runs the command, with its arguments."""
    with tempfile.TemporaryDirectory() as directory:
        log, usage, model = (Path(directory, name) for name in ("log", "usage", "model.json"))
        command = [
            sys.executable,
            meter.__file__,
            usage,
            *wrapper,
            sys.executable,
            "-m",
            "ooc_boost",
            "train",
        ]
        command += [
            data,
            f"--model={model}",
            f"--log={log}",
            f"--rounds={rounds}",
            "--max-depth=8",
            "--eta=0.1",
        ]
        subprocess.run([*command, *flags], check=check, stdout=subprocess.DEVNULL)
        return TrainingRun(
            list(map(json.loads, log.read_text().splitlines())),
            json.loads(usage.read_text()),
            json.loads(model.read_text())["learner"]["gradient_booster"],
        )
