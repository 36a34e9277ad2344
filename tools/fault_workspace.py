"""The data, stores and commands for fault trials, and the invariants that are checked after each."""

import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ooc_boost.fileio.locks import LOCK_SUFFIX
from ooc_boost.store.derived import list_page_cache_entries
from ooc_boost.store.manifest import MANIFEST, Manifest
from ooc_boost.store.reader import StoreReader
from tools.fault_injection import run_forked, run_in_process

_ROUNDS = 4
_CHECKPOINT_FLAGS = "--checkpoint-seconds 0 --threads 2"
_STORE_FLAGS = "--label y --store store --shard fast=2 --shard slow --block-rows 128"
_TRAINING_FLAGS = (
    f"--model model.json --log log.jsonl --rounds {_ROUNDS} --max-depth 3 --subsample 0.8 {_CHECKPOINT_FLAGS}"
)
TRAIN = f"train store {_TRAINING_FLAGS} --valid ../data/2.parquet --scratch scratch"
# Drops the first day, and adds one in the middle and one at the end.
_SYNC = f"ingest ../days/[1-9].parquet ../days/1[01].parquet --store store --sync {_CHECKPOINT_FLAGS}"
COMMANDS = {
    "ingest": f"ingest ../data {_STORE_FLAGS} {_CHECKPOINT_FLAGS}",
    "overwrite": f"ingest ../data {_STORE_FLAGS} {_CHECKPOINT_FLAGS} --overwrite",
    "append": f"ingest ../data --store store --append {_CHECKPOINT_FLAGS}",
    "sync": _SYNC,
    "sync and rebin": f"{_SYNC} --rebin",
    "train": TRAIN,
    "train after sync": f"train store {_TRAINING_FLAGS} --valid ../days/12.parquet",
    "train on sources": f"train ../data {_STORE_FLAGS} {_TRAINING_FLAGS}",
    "predict": "predict model.json ../data --output predictions.csv",
}
_INITIAL_COMMANDS = [
    f"ingest ../data/1.parquet {_STORE_FLAGS}",
    "train store --model model.json --rounds 1 --max-bin 8",
]
_WINDOW_COMMANDS = [
    f"ingest ../days/[0-46-9].parquet ../days/10.parquet {_STORE_FLAGS}",
    "train store --model model.json --rounds 1 --valid ../days/12.parquet",
]
_INGEST_BYSTANDER = "ingest ../data/2.parquet --label y --store bystander"
# The commands that are run before each kind of trial.
_SETUPS = {
    "ingest": [],
    "overwrite": _INITIAL_COMMANDS,
    "append": _INITIAL_COMMANDS,
    "sync": _WINDOW_COMMANDS,
    "sync and rebin": _WINDOW_COMMANDS,
    "train": _INITIAL_COMMANDS,
    "train after sync": [*_WINDOW_COMMANDS, _SYNC],
    "train on sources": [],
    "predict": [*_INITIAL_COMMANDS, "predict model.json ../data/2.parquet --output predictions.csv"],
    "hostile": [*_INITIAL_COMMANDS, TRAIN, _INGEST_BYSTANDER],
    "hostile synced": [*_WINDOW_COMMANDS, _SYNC, _INGEST_BYSTANDER],
}

Artifacts = dict[str, bytes | str | None]


def read_files(directory: Path) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def _read_artifacts() -> Artifacts:
    """Return the output files, and the store's data id after asserting that the store is valid."""
    artifacts: Artifacts = {"store": None}
    if Path("store", MANIFEST).exists():
        verification = run_in_process("verify store")
        assert verification.status == 0, verification.output
        artifacts["store"] = Manifest.load(Path("store", MANIFEST)).data_id
    outputs = map(Path, ("model.json", "predictions.csv"))
    return artifacts | {path.name: path.read_bytes() if path.exists() else None for path in outputs}


def _run_successfully(command: str) -> None:
    result = run_in_process(command)
    assert result.status == 0, f"`{command}`: {result.output}"


def _find_orphaned_files() -> set[Path]:
    with StoreReader(Path("store")) as store:
        expected = [reader.path for reader in store.readers] + [
            directory / "owner" for directory in store.shard_directories
        ]
        for cache_entry in list_page_cache_entries(store.path, store.shard_directories):
            if cache_entry.layout.exists():
                expected += [
                    cache_entry.layout,
                    *cache_entry.shard_files,
                    cache_entry.directory / LOCK_SUFFIX,
                ]
    expected += map(
        Path, (f"store/{MANIFEST}", f"store/{LOCK_SUFFIX}", "model.json", "log.jsonl", "predictions.csv")
    )
    known = {known_path for path in expected for known_path in (path.resolve(), *path.resolve().parents)}
    return {path.resolve() for path in Path().rglob("*") if path.name != "scratch"} - known


class FaultWorkspace:
    """Trials run in `directory`, which `reset` restores to a snapshot. It must be the working directory."""

    def __init__(self, root: Path) -> None:
        self.directory = root / "work"
        self._saved = root / "saved"
        _write_data(root / "data", {1: 420, 2: 300})
        _write_data(root / "days", dict.fromkeys(range(13), 90))
        self.directory.mkdir()
        self.before: dict[str, Artifacts] = {}
        self.after: dict[str, Artifacts] = {}
        self.baseline_runs = {}
        with contextlib.chdir(self.directory):
            for name, setup in _SETUPS.items():
                self._clear()
                for command in setup:
                    _run_successfully(command)
                self._save(name)
            for name, command in COMMANDS.items():
                self.reset(name)
                _run_successfully(command)
                self.after[name] = _read_artifacts()
                self.reset(name)
                self.baseline_runs[name] = run_forked(command)
                assert _read_artifacts() == self.after[name], f"`{command}` gave two results."
            self._save_with_checkpoint()

    def _save_with_checkpoint(self) -> None:
        self.reset("train")
        model = Path("model.json").read_bytes()
        with mock.patch("ooc_boost.boosting.checkpoint.Checkpoint.remove"):
            _run_successfully(f"{TRAIN} --rounds {_ROUNDS // 2}")
        Path("model.json").write_bytes(model)
        Path("log.jsonl").unlink()
        self._save("damage")

    def _save(self, name: str) -> None:
        self.before[name] = _read_artifacts()
        shutil.copytree(self.directory, self._saved / name)

    def _clear(self) -> None:
        for path in self.directory.iterdir():
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def reset(self, name: str) -> None:
        self._clear()
        shutil.copytree(self._saved / name, self.directory, dirs_exist_ok=True)

    def check_atomicity(self, name: str, *, is_complete: bool) -> None:
        """Assert that the store and each output are either entirely old or entirely new."""
        for artifact, actual in _read_artifacts().items():
            allowed = [self.after[name][artifact]]
            if not is_complete:
                allowed.append(self.before[name][artifact])
            assert actual in allowed, (
                f"After `{COMMANDS[name]}`, {artifact} is neither the old nor the new one."
            )

    def check_rerun(self, name: str, *, allow_orphans: bool) -> None:
        _run_successfully(COMMANDS[name])
        self.check_atomicity(name, is_complete=True)
        if name.startswith("train"):
            rounds = [json.loads(line)["round"] for line in Path("log.jsonl").read_bytes().splitlines()]
            assert rounds == list(range(1, _ROUNDS + 1)), f"The log of `{COMMANDS[name]}` has {rounds}."
        assert allow_orphans or not _find_orphaned_files(), (
            f"`{COMMANDS[name]}` left {_find_orphaned_files()}."
        )


def _write_data(directory: Path, row_counts: dict[int, int]) -> None:
    directory.mkdir()
    rng = np.random.default_rng(0)
    for file_number, n_rows in row_counts.items():
        size = rng.normal(size=n_rows)
        city = rng.integers(0, 9, n_rows)
        columns = {
            "size": np.where(rng.random(n_rows) < 0.8, size, np.nan),
            "day": 20240101 + rng.integers(0, 28, n_rows),
            "city": np.char.add("city ", city.astype(str)),
            "y": (size + np.sin(city) + rng.normal(size=n_rows) > 0).astype(np.int8),
        }
        pq.write_table(pa.table(columns), directory / f"{file_number}.parquet")
