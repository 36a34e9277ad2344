"""A reader written from docs/format.md alone. It shares no code with the package."""

import json
import struct
from itertools import accumulate, islice
from pathlib import Path

import lz4.block
import xxhash
import zstandard


def read_manifest(store):
    text = Path(store, "ooc-store.json").read_bytes()
    assert text[:31] == b'{"checksum":"%016x",' % xxhash.xxh3_64_intdigest(text[31:])
    document = json.loads(text.decode("ascii"))
    assert document["format"] == "ooc_boost store"
    assert document["version"] in (1, 2)
    return document["store"]


def read_container(path, expected_checksum):
    """Return each item's records, as (bytes, metadata) pairs."""
    data = path.read_bytes()
    items = {}
    n_records, checksum, magic = struct.unpack("<QQ8s", data[-24:])
    index = data[-24 - 40 * n_records : -24]
    assert (magic, checksum, xxhash.xxh3_64_intdigest(index)) == (b"OOCBOOST", expected_checksum, checksum)
    for item, record_index, size, offset, metadata, checksum in struct.iter_unpack("<QIIQQQ", index):
        record = data[offset : offset + size]
        assert (xxhash.xxh3_64_intdigest(record), record_index) == (checksum, len(items.setdefault(item, [])))
        items[item].append((record, metadata))
    assert sum(len(record) for records in items.values() for record, _ in records) + len(index) + 24 == len(
        data
    )
    return items


def read_blocks(store):
    manifest = read_manifest(store)
    blocks = {}
    for file in manifest["files"]:
        shard = manifest["shards"][file["shard"]]
        name = f"ooc-{manifest['store_id']}"
        directory = Path(store).resolve() / shard["relative"] / name
        directory = directory if directory.exists() else Path(shard["path"], name)
        items = read_container(directory / file["name"], file["checksum"])
        blocks |= zip(file.get("blocks") or items, items.values(), strict=True)
    return [blocks[index] for index in range(manifest["n_blocks"])]


def decode_parts(record):
    (n_parts,) = struct.unpack("<I", record[-4:])
    start = 0
    for tag, raw_size, stored_size in struct.iter_unpack("<BII", record[-4 - 9 * n_parts : -4]):
        part = record[start : start + stored_size]
        start += stored_size
        if tag == 1:
            part = lz4.block.decompress(part, uncompressed_size=raw_size)
        elif tag == 2:
            part = zstandard.decompress(part, max_output_size=raw_size)
        assert len(part) == raw_size
        yield part


def decode_arrays(record, types):
    """`types` has a letter of the struct module for each array."""
    parts = decode_parts(record)
    arrays = []
    for letter in types:
        items = zip(*islice(parts, struct.calcsize(f"<{letter}")), strict=True)
        arrays.append([struct.unpack(f"<{letter}", bytes(item))[0] for item in items])
    assert next(parts, None) is None
    return arrays


def decode_strings(sizes, data):
    data = iter(data)
    strings = [bytes(islice(data, size)) for size in sizes]
    assert strings == sorted(set(strings))
    return [string.decode() for string in strings]


def decode_float(key, width):
    top = 1 << 8 * width - 1
    bits = key ^ (top if key & top else 2 * top - 1)
    return struct.unpack("<f" if width == 4 else "<d", bits.to_bytes(width, "little"))[0]


def decode_block(block):
    records, metadata = zip(*block, strict=True)
    *targets, sizes, data = decode_arrays(records[0], "dffQIB")
    if names := decode_strings(sizes, data):
        targets[0] = [names[int(label)] for label in targets[0]]
    roles = list(zip(("label", "weight", "offset", "group"), targets, strict=True))
    rows = [{role: column[row] for role, column in roles if column} for row in range(metadata[0])]

    id_deltas, kinds, n_entries, n_runs, stripe_ends = decode_arrays(records[1], "QBIII")
    assert sum(n_entries) == metadata[1]
    ids = list(accumulate(id_deltas))
    dictionaries = iter(records[2 + 2 * len(stripe_ends) : len(records) - (metadata[-1] == 2**63)])
    for stripe, (start, end) in enumerate(zip([0, *stripe_ends], stripe_ends, strict=False)):
        deltas32, deltas64, lengths = map(iter, decode_arrays(records[2 + 2 * stripe], "IQH"))
        entries = (total % 65_536 for total in accumulate(decode_arrays(records[3 + 2 * stripe], "H")[0]))
        for column in range(start, end):
            keys = accumulate(islice(deltas64 if kinds[column] == 1 else deltas32, n_runs[column]))
            run_lengths = list(islice(lengths, n_runs[column]))
            if kinds[column] == 2:
                sizes, data, dictionary_lengths = decode_arrays(next(dictionaries), "IBH")
                assert dictionary_lengths == run_lengths
                values = map(decode_strings(sizes, data).__getitem__, keys)
            else:
                values = [decode_float(key, 8 if kinds[column] else 4) for key in keys]
            for value, length in zip(values, run_lengths, strict=True):
                for row in islice(entries, length + 1):
                    rows[row][ids[column]] = value
    assert next(dictionaries, None) is None
    return rows


def read_rows(store):
    return [row for block in read_blocks(store) for row in decode_block(block)]
