"""Fuzz the LibSVM reader, with bounds checks on, against a slow and obvious parser.

    python tools/fuzz_libsvm.py --seconds 600

Each file must give the reference's rows, or an error on the line where the reference finds one.
"""

import argparse
import itertools
import json
import math
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

os.environ["NUMBA_BOUNDSCHECK"] = "1"

import numpy as np

from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError
from ooc_boost.params import InputOptions
from ooc_boost.runtime.thread_pool import ThreadPool
from ooc_boost.sources import open_source

Row = tuple[float, list[tuple[int, float]]]

NUMBER = rb"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity))"
FRAGMENTS = [
    *(bytes([byte]) for byte in b" \t\r\n:#.,+-eE0159q\x80\xff\x0b"),
    *b"qid: nan inf infinit 1e400 1e-400 18446744073709551615 18446744073709551616 1:1 \r\n".split(b" "),
    b"0" * 25,
    b"9" * 40,
]


def generate_number(generator: random.Random) -> str:
    value = generator.gauss(0, 1) * 10.0 ** generator.choice([0, 0, 7, generator.randint(-50, 37)])
    if generator.random() < 0.2:  # halfway between two float32 values
        narrow = np.float32(value)
        value = (float(narrow) + float(np.nextafter(narrow, np.float32(0)))) / 2
    form = generator.choice(["%.0f", "%.3f", "%g", "%.16g", "%.17g", "%+.24E", "%.45f"])
    return generator.choice(["0", "nan", "-inf"]) if generator.random() < 0.05 else form % value


def generate_file(generator: random.Random) -> bytes:
    lines = []
    for _ in range(generator.randint(1, 6)):
        top = generator.choice([40, 10**6, 2**62])
        indices = generator.sample(range(top), generator.randint(0, 9))
        entries = [
            f"{index}:{generate_number(generator)}" for index in generator.choice([indices, sorted(indices)])
        ]
        qid = ["qid:5"] if generator.random() < 0.2 else []
        lines.append(
            " ".join([generate_number(generator), *qid, *entries]) + generator.choice(["", " ", " # a:b"])
        )
    text = bytearray(generator.choice(["\n", "\r\n"]).join(lines).encode())
    for _ in range(generator.choice([0, 1, 1, 2, 8])):
        start = generator.randint(0, len(text))
        end = start + generator.choice([0, 0, 1, 3, len(text)])
        text[start:end] = generator.choice([b"", text[start - 12 : start], *generator.sample(FRAGMENTS, 4)])
    return bytes(text)


def parse_with_reference(text: bytes, drop_zeros: bool) -> list[Row] | int:
    """Return the labelled rows, or the number of the first invalid line."""
    rows = []
    for line_number, line in enumerate(re.split(rb"\r\n|\r|\n", text), 1):
        tokens = re.findall(rb"[^ \t]+", line.partition(b"#")[0])
        label = float(tokens.pop(0)) if tokens and re.fullmatch(NUMBER, tokens[0]) else math.nan
        if tokens and (qid := re.fullmatch(rb"qid:-?(\d+)", tokens[0])) and int(qid[1]) < 2**64:
            del tokens[0]
        matches = [re.fullmatch(rb"(\d+):(%b)" % NUMBER, token) for token in tokens]
        entries = {int(match[1]): float(match[2]) for match in matches if match}
        if len(entries) < len(tokens) or any(index >= 2**64 for index in entries):
            return line_number
        rounded = {
            key: float(np.float32(value)) if abs(value) < 2**24 else value for key, value in entries.items()
        }
        present = [
            entry for entry in rounded.items() if not math.isnan(entry[1]) and (entry[1] or not drop_zeros)
        ]
        if math.isfinite(label):
            rows.append((label, present))
    return rows


def parse_with_source(path: Path, drop_zeros: bool, thread_pool: ThreadPool) -> list[Row] | int:
    options = InputOptions(format="libsvm", drop_unlabelled=True)
    source = open_source(path, options, schema=Schema(label="label", absent_is_zero=drop_zeros))
    rows = []
    try:
        for source_batch in source.read_batches(thread_pool, source.min_memory, path.parent):
            sparse = source_batch.batch.features
            entries = list(zip(sparse.ids.tolist(), sparse.values.tolist(), strict=True))
            spans = itertools.pairwise(sparse.row_starts)
            rows += zip(
                source_batch.batch.targets.label.tolist(), (entries[a:b] for a, b in spans), strict=True
            )
    except InputError as error:
        if location := re.match(rf"{re.escape(str(path))}, line (\d+): ", str(error)):
            return int(location[1])
        raise
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=600, help="stop after this long")
    parser.add_argument("--cases", type=int, default=sys.maxsize, help="stop after this many files")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    generator = random.Random(arguments.seed)
    deadline = time.process_time() + arguments.seconds
    counts = {"read": 0, "refused": 0}
    with tempfile.TemporaryDirectory() as directory, ThreadPool(1) as thread_pool:
        path = Path(directory, "case.libsvm")
        while sum(counts.values()) < arguments.cases and time.process_time() < deadline:
            text = generate_file(generator)
            drop_zeros = generator.random() < 0.3
            path.write_bytes(text)
            expected = parse_with_reference(text, drop_zeros)
            try:
                found = parse_with_source(path, drop_zeros, thread_pool)
            except Exception as error:
                error.add_note(f"Input: {text!r}")
                raise
            if found != expected:
                print(f"Input: {text!r}\nExpected: {expected}\nFound: {found}", file=sys.stderr)
                return 1
            counts["refused" if isinstance(found, int) else "read"] += 1
    print(json.dumps(counts))
    return 0


if __name__ == "__main__":
    sys.exit(main())
