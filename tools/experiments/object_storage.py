"""The time of an ingest from S3 with a delay on each request, against the same files on a local disk.

python -m tools.experiments.object_storage --data data

The server, the proxy that adds the delay, and the ingest share this machine's cores.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import pyarrow.csv
import pyarrow.parquet as pq

from ooc_boost.runtime.memory import MIB
from ooc_boost.store.manifest import MANIFEST, Manifest
from tools.bench import meter
from tools.bench.datasets import ensure_dataset
from tools.bench.job import LABEL
from tools.experiments.disk_bench import format_markdown
from tools.s3_server import BUCKET, Proxy, S3Server, get_client_environment

_THREADS = 2


def write_parts(source: Path, directory: Path, suffix: str, part_count: int) -> None:
    table = pq.read_table(source)
    write = pq.write_table if suffix == "parquet" else pyarrow.csv.write_csv
    part_rows = -(-len(table) // part_count)
    directory.mkdir()
    with ThreadPoolExecutor(_THREADS) as executor:
        parts = (table.slice(index * part_rows, part_rows) for index in range(part_count))
        list(executor.map(write, parts, (directory / f"{index}.{suffix}" for index in range(part_count))))


def time_ingest(data: str, store: Path, port: int, flags: list[str]) -> tuple[float, float, str]:
    """Return the seconds and the peak MiB of the command, and the digest of the store's rows."""
    usage = store.with_name("usage.json")
    command = [sys.executable, meter.__file__, usage, sys.executable, "-m", "ooc_boost", "ingest", data]
    command += [f"--store={store}", f"--label={LABEL}", f"--threads={_THREADS}", "--quiet", *flags]
    start_time = time.perf_counter()
    subprocess.run(
        command, check=True, stdout=subprocess.DEVNULL, env=os.environ | get_client_environment(port)
    )
    seconds = time.perf_counter() - start_time
    data_id = Manifest.load(store / MANIFEST).data_id
    shutil.rmtree(store)
    return seconds, json.loads(usage.read_text())["peak_bytes"] / MIB, data_id


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="where generated files are kept and reused")
    parser.add_argument("--shape", default="dense")
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--layouts", nargs="+", default=["parquet:10"], metavar="FORMAT:FILES")
    parser.add_argument("--delay", type=float, default=0.03, help="seconds added to each request")
    parser.add_argument("--memory", help="our limit")
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    dataset = ensure_dataset(options.shape, options.data.resolve(), options.rows, 0, None, _THREADS)
    flags = [f"--memory={options.memory}"] if options.memory else []
    rows = []
    with (
        tempfile.TemporaryDirectory(dir=options.data) as work_directory,
        S3Server(work := Path(work_directory).resolve()) as server,
        Proxy(server.port, lambda _: time.sleep(options.delay)) as proxy,
    ):
        for layout in options.layouts:
            suffix, part_count = layout.split(":")
            write_parts(dataset.train, directory := work / f"{suffix}-{part_count}", suffix, int(part_count))
            for path in directory.iterdir():
                server.put(f"{directory.name}/{path.name}", path.read_bytes())
            os.sync()
            sources = str(directory), f"s3://{BUCKET}/{directory.name}"
            runs = [
                [time_ingest(source, work / "store", proxy.port, flags) for source in sources]
                for _ in range(options.repeat)
            ]
            if len({data_id for pair in runs for _, _, data_id in pair}) > 1:
                raise SystemExit("The stores have different rows.")
            local_seconds, remote_seconds = (
                median(run[0] for run in side) for side in zip(*runs, strict=True)
            )
            ratio = median(remote[0] / local[0] for local, remote in runs)
            rows.append((layout, local_seconds, remote_seconds, ratio, max(remote[1] for _, remote in runs)))
    server_name = "SeaweedFS" if server.is_seaweedfs else "moto"
    print(format_markdown(["Files", "Local, s", f"{server_name}, s", "Ratio", "Peak MiB from S3"], rows))


if __name__ == "__main__":
    main()
