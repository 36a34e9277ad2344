"""Measure the bytes of blocks and binned pages, labels aside, on three public data sets.

python -m tools.sizes DIRECTORY
"""

import argparse
import sys
import tempfile
from pathlib import Path

import ooc_boost
from ooc_boost.fileio.container import ContainerReader
from ooc_boost.store.block import TARGETS
from ooc_boost.store.reader import StoreReader

# Input options, then the maximum sizes: of blocks as a fraction of 8 bytes per entry, and of pages per row.
CASES = {
    "covertype_part.csv.gz": ({"label": "Cover_Type"}, 0.045, 11.5),
    "freMTPL2freq.parquet": ({"label": "ClaimNb", "ignore": "IDpol"}, 0.09, 5),
    "a9a.train.libsvm": ({}, 0.06, 6.5),
}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", metavar="directory", type=Path, help=f"holds {', '.join(CASES)}")
    directory = parser.parse_args().directory
    n_misses = 0
    for name, (options, max_block_fraction, max_page_bytes_per_row) in CASES.items():
        with tempfile.TemporaryDirectory() as temporary:
            ooc_boost.train(directory / name, store=temporary, rounds=0, codec="zstd:1", **options)
            with StoreReader(Path(temporary)) as store:
                label_bytes = sum(
                    int(reader.index["size"][reader.index["record"] == TARGETS].sum())
                    for reader in store.readers
                )
                block_fraction = (store.n_bytes - label_bytes) / (8 * store.n_entries)
            (path,) = Path(temporary).glob("*/pages-*.ooc")
            pages = ContainerReader(path, None, "page")
            pages.close()
        page_bytes_per_row = pages.size / store.n_rows
        print(
            f"{name:24}blocks {block_fraction:.2%} (at most {max_block_fraction:.1%}), "
            f"pages {page_bytes_per_row:.2f} bytes a row (at most {max_page_bytes_per_row})"
        )
        n_misses += block_fraction > max_block_fraction or page_bytes_per_row > max_page_bytes_per_row
    return 1 if n_misses else 0


if __name__ == "__main__":
    sys.exit(main())
