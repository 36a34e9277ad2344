"""Runs one step of a peer in a separate process: `python -m tools.bench.peer train|predict NAME DIR`."""

import importlib
import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
lazy from sklearn.datasets import load_svmlight_file  # It must not count towards the time of training.

from tools.bench.job import JOB, LOG, PEER_PREDICTIONS, Job
from tools.bench.peer_data import MatrixReader


def main(step: str, name: str, directory: Path) -> None:
    library, _, variant = name.partition("-")
    peer = importlib.import_module(f"tools.bench.peer_{library}")
    job = Job(**json.loads((directory / JOB).read_text()))
    pa.set_cpu_count(job.threads)
    reader = None if job.is_text else MatrixReader(job.train, directory / "vocabulary.json")
    if step == "predict":
        if reader is None:
            features = load_svmlight_file(job.held_out, dtype=np.float32, zero_based=True)[0]
        else:
            features = reader.read_all(job.held_out).features
        np.save(directory / PEER_PREDICTIONS, peer.predict(directory, features))
        return

    read_before = 0

    def log_round() -> None:
        nonlocal read_before
        read = 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        print(json.dumps({"time": time.time(), "bytes_read": read - read_before}), file=log)
        read_before = read

    with (directory / LOG).open("w") as log:
        peer.train(job, variant, directory, reader, log_round)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
