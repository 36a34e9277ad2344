"""Kill, starve and damage ooc-boost on a tiny data set, and check what is left each time.

    python -m tools.faults                      # the long run
    python -m tools.faults kills=50 damage=20   # only these

Every trial must end in the identical result or a clear error. A hang, a crash, a wrong model, the loss
of an earlier store or model, or litter after a rerun stops the run with an AssertionError.
"""

import argparse
import contextlib
import json
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ooc_boost.store.manifest import MANIFEST, serialize_with_checksum
from tools.fault_injection import (
    CommandResult,
    FullDisk,
    KillAtStep,
    MissingDirectory,
    run_forked,
    run_in_process,
)
from tools.fault_workspace import COMMANDS, TRAIN, FaultWorkspace, read_files

Trials = Iterator[str]  # the outcome of each trial

_EVERY_STEP = 10**6
LONG_RUN = {"kills": 200, "damage": 1000, "full_disk": _EVERY_STEP, "vanishing": 100, "hostile": 200}
LONG_RUN |= {"kills_at_writes": 200, "sync": _EVERY_STEP}
_INVALID_VALUES: list[Any] = [None, True, False, -1, 0, 1, 2, 7, 2**40, 2**70, 0.5, 1e300, float("nan")]
_INVALID_VALUES += ["", "x", "..", "a\0b", "text", "category", "../bystander", "0" * 16, [], [0], [[]], {}]


def _check_trial(
    workspace: FaultWorkspace, name: str, result: CommandResult, *, allow_orphans: bool = False
) -> str:
    workspace.check_atomicity(name, is_complete=result.status == 0)
    workspace.check_rerun(name, allow_orphans=allow_orphans)
    return result.outcome


def run_kill_trials(workspace: FaultWorkspace, rng: random.Random, count: int) -> Trials:
    """SIGKILL after a random time. A command that finishes first is not counted."""
    seconds = {name: result.seconds for name, result in workspace.baseline_runs.items() if name != "predict"}
    while count:
        name = list(seconds)[count % len(seconds)]
        workspace.reset(name)
        result = run_forked(COMMANDS[name], kill_after=rng.uniform(0, seconds[name]))
        outcome = _check_trial(workspace, name, result)
        if outcome == "killed":
            count -= 1
            yield outcome
        else:
            seconds[name] = result.seconds


def _sample_steps(
    workspace: FaultWorkspace, rng: random.Random, count: int, keyword: str = ""
) -> Iterator[tuple[str, int]]:
    """Yield `count` random steps of the commands whose names contain `keyword`."""
    runs = {name: result for name, result in workspace.baseline_runs.items() if keyword in name}
    steps = [(name, step) for name, result in runs.items() for step in range(result.n_steps)]
    for name, step in rng.sample(steps, min(count, len(steps))):
        workspace.reset(name)
        yield name, step


def run_kill_at_write_trials(workspace: FaultWorkspace, rng: random.Random, count: int) -> Trials:
    """SIGKILL just before a call that changes the file system."""
    for name, step in _sample_steps(workspace, rng, count):
        yield _check_trial(workspace, name, run_forked(COMMANDS[name], KillAtStep(step)))


def run_full_disk_trials(workspace: FaultWorkspace, rng: random.Random, count: int) -> Trials:
    """Every write fails from one file system call on."""
    for name, step in _sample_steps(workspace, rng, count):
        yield _check_trial(workspace, name, run_forked(COMMANDS[name], FullDisk(step)))


def run_sync_trials(workspace: FaultWorkspace, rng: random.Random, count: int) -> Trials:
    """A kill or a full disk at a step of a sync, or of the training that updates the pages after it."""
    for name, step in _sample_steps(workspace, rng, count, keyword="sync"):
        fault = rng.choice([KillAtStep, FullDisk])(step)
        yield _check_trial(workspace, name, run_forked(COMMANDS[name], fault))


def run_missing_shard_trials(workspace: FaultWorkspace, rng: random.Random, count: int) -> Trials:
    """A shard's directory goes away, as if unmounted, and comes back after the command."""
    for name, step in _sample_steps(workspace, rng, count):
        shard = Path(rng.choice(["fast", "slow"]))
        moved_path = Path("unmounted")
        result = run_forked(COMMANDS[name], MissingDirectory(step, shard, moved_path))
        if moved_path.exists():
            shutil.copytree(moved_path, shard, dirs_exist_ok=True)
            shutil.rmtree(moved_path)
        yield _check_trial(workspace, name, result, allow_orphans=True)


def run_corruption_trials(workspace: FaultWorkspace, rng: random.Random, count: int) -> Trials:
    """Change a byte of, or truncate, a store file or a checkpoint, then run `train` and `verify`."""
    for _ in range(count):
        workspace.reset("damage")
        path = rng.choice(
            sorted(path for path, data in read_files(Path()).items() if data and path.name != "model.json")
        )
        data = bytearray(path.read_bytes())
        # Half of the faults go near the end, where the index and footer are.
        offset = rng.randrange(max(0, len(data) - 200) if rng.random() < 0.5 else 0, len(data))
        if rng.random() < 0.25:
            del data[offset:]
        else:
            data[offset] ^= rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])
        path.unlink()
        path.write_bytes(data)
        is_primary_data = path.name == MANIFEST or path.name.startswith("blocks")
        if is_primary_data and rng.random() < 0.5:
            for layout in Path("store").glob("*/layout.ooc"):
                layout.unlink()
        result = run_forked(TRAIN)
        description = f"{path} at byte {offset}"
        if result.status:
            assert is_primary_data, f"{description}: {result.output}"
            assert path.name in result.output, f"{description}: {result.output}"
        expected = workspace.before["damage"] if result.status else workspace.after["train"]
        assert Path("model.json").read_bytes() == expected["model.json"], description
        verification = run_in_process("verify store")
        assert verification.status == is_primary_data, f"{description}: {verification.output}"
        yield result.outcome


def run_invalid_manifest_trials(workspace: FaultWorkspace, rng: random.Random, count: int) -> Trials:
    """A manifest with invalid values and a valid checksum must not cause changes outside its store."""
    commands = [TRAIN, TRAIN, COMMANDS["append"], COMMANDS["overwrite"], "inspect store", "verify store"]
    commands += ["clean store", "clean --delete store", COMMANDS["sync and rebin"]]
    for _ in range(count):
        workspace.reset(rng.choice(["hostile", "hostile synced"]))
        document, other = (json.loads(Path(name, MANIFEST).read_bytes()) for name in ("store", "bystander"))
        del document["checksum"]
        if rng.random() < 0.2:
            shard = {"path": str(Path("bystander").resolve()), "relative": "../bystander"}
            borrowed = rng.choice([other["store"], {"store_id": other["store"]["store_id"]}])
            document["store"] |= {**borrowed, "shards": [shard, shard]}
        else:
            # A limit of one byte a second is valid, and would only look like a hang.
            container, key = rng.choice(
                [slot for slot in _iter_json_entries(document["store"]) if slot[1] != "read_limit"]
            )
            container[key] = rng.choice(_INVALID_VALUES)
        Path("store", MANIFEST).write_bytes(serialize_with_checksum(document))
        bystander_files = read_files(Path("bystander"))
        names = {*Path().iterdir(), Path("log.jsonl"), Path("scratch")}
        results = [run_forked(command) for command in rng.sample(commands, 2)]
        assert read_files(Path("bystander")) == bystander_files, document
        assert all(path in names or "model.json" in path.name for path in Path().iterdir()), document
        yield "clear error" if any(result.status for result in results) else "harmless"


def _iter_json_entries(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container and key in a JSON value. Of a list, only the ends."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else sorted({0, len(value) - 1} if value else ()):
            yield value, key
            yield from _iter_json_entries(value[key])


TRIAL_KINDS: dict[str, Callable[[FaultWorkspace, random.Random, int], Trials]] = {
    "kills": run_kill_trials,
    "kills_at_writes": run_kill_at_write_trials,
    "full_disk": run_full_disk_trials,
    "sync": run_sync_trials,
    "vanishing": run_missing_shard_trials,
    "damage": run_corruption_trials,
    "hostile": run_invalid_manifest_trials,
}


def run_trials(workspace: FaultWorkspace, kind: str, count: int, seed: int) -> Counter[str]:
    with contextlib.chdir(workspace.directory):
        return Counter(TRIAL_KINDS[kind](workspace, random.Random(f"{kind} {seed}"), count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("counts", nargs="*", metavar="KIND=N", help=f"Kinds: {', '.join(TRIAL_KINDS)}.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    counts = {
        kind: int(count) for kind, count in (argument.split("=") for argument in arguments.counts)
    } or LONG_RUN
    with tempfile.TemporaryDirectory(prefix="ooc-faults-") as directory:
        workspace = FaultWorkspace(Path(directory))
        for kind, count in counts.items():
            started = time.monotonic()
            outcomes = run_trials(workspace, kind, count, arguments.seed)
            shown = ", ".join(f"{n} {outcome}" for outcome, n in outcomes.most_common())
            print(
                f"{kind}: {outcomes.total()} trials in {time.monotonic() - started:.0f} s: {shown}",
                flush=True,
            )


if __name__ == "__main__":
    main()
