"""One file, so that one server serves all of these tests."""

import gzip
import io
import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import ooc_boost
from ooc_boost.errors import AccessDeniedError, InputError, RemoteError
from ooc_boost.fileio.remote import read_ahead
from ooc_boost.fileio.remote.paths import RemotePath
from tests.remote.tables import add_deletion_vector, make_table, train_trees
from tests.sources.reading import get_error_message, read, write_text_file
from tools.s3_server import ACCESS_KEY, SECRET_KEY

FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n"
UNAVAILABLE = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\n\r\n"


def encode_parquet(table, **options):
    buffer = io.BytesIO()
    pq.write_table(table, buffer, **options)
    return buffer.getvalue()


def encode_csv(table):
    buffer = io.BytesIO()
    pa.csv.write_csv(table, buffer)
    return buffer.getvalue()


def get_requested_range(header):
    match = re.search(r"range: bytes=(\d+)-(\d+)", header, re.IGNORECASE)
    return range(int(match[1]), int(match[2]) + 1) if match else range(0)


def call_at_read(s3, name, action):
    """Call `action` once, at the first request for more than 64 KiB of the object `name`."""
    lock = threading.Lock()
    pending = [action]

    def on_request(header):
        with lock:
            if pending and name in header and len(get_requested_range(header)) > 1 << 16:
                pending.pop()()

    s3.proxy.on_request = on_request
    return pending


def read_data_id(path):
    return re.search(r'"data_id":"(\w+)"', (path / "ooc-store.json").read_text())[1]


@pytest.mark.parametrize("suffix", ["parquet", "csv", "csv.gz"])
@pytest.mark.parametrize("pattern", ["", "/", "/part=*/*", "/**/f1*", "/part=10/f2.SUFFIX"])
def test_trees_equal_those_of_local_files(s3, tmp_path, suffix, pattern):
    encode = encode_parquet if suffix == "parquet" else encode_csv
    for seed, name in enumerate(
        ["part=10/f2", "part=10/f10", "part=9/f1", "part=9/_tmp/f1", "part=9/f1 é+%20"]
    ):
        data = encode(make_table(300, seed))
        write_text_file(tmp_path / "d", gzip.compress(data) if "gz" in suffix else data, f"{name}.{suffix}")
    write_text_file(tmp_path / "d", "", "_SUCCESS")
    pattern = pattern.replace("SUFFIX", suffix)
    assert train_trees(s3.upload(tmp_path / "d") + pattern) == train_trees(f"d{pattern}")


@pytest.mark.parametrize("name", ["", "/a.libsvm"])
def test_libsvm_is_read_with_its_sidecar_files(s3, name):
    s3.put("a.libsvm", "1 1:2\n0 2:3\n")
    s3.put("a.libsvm.weight", "4\n5\n")
    result = read(s3.url + name)
    assert (result.rows, result.get_target("weight")) == ([{1: 2}, {2: 3}], [4, 5])


def test_a_delta_table_is_read_from_s3(s3, tmp_path):
    table = make_table(900)
    deltalake.write_deltalake("t", table, partition_by=["day"])
    deltalake.DeltaTable("t").delete("x1 > 1")
    s3.upload(tmp_path / "t")
    assert train_trees(s3.url) == train_trees("t")
    pq.write_table(table, "all.parquet")
    assert train_trees(f"{s3.url}@v0") == train_trees("all.parquet")
    assert "Name the table itself" in get_error_message(f"{s3.url}/day=2025-01-09", label="y")


@pytest.mark.parametrize("pattern", ["", "/t", "/t/data", "/t/data/a.parquet", "/t/*/*.parquet"])
@pytest.mark.parametrize(
    ("marker", "name"), [(".hoodie/x", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")]
)
def test_other_table_formats_are_refused(s3, pattern, marker, name):
    s3.put("t/data/a.parquet", encode_parquet(make_table(5)))
    s3.put(f"t/{marker}", "{}")
    assert f"{s3.url}/t is a" in (message := get_error_message(s3.url + pattern, label="y"))
    assert f"{name} table" in message


def test_a_listing_of_over_1000_objects_is_complete(s3):
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda index: s3.put(f"{index}.libsvm", f"{index} 1:1\n"), range(1010)))
    assert read(s3.url).labels == list(range(1010))


def test_only_the_selected_columns_are_fetched_and_only_once(s3):
    table = make_table(200_000, column_count=16)
    data = encode_parquet(table, row_group_size=100_000, use_dictionary=False)
    url = s3.put("a.parquet", data)
    sizes = []
    s3.proxy.on_request = lambda header: sizes.append(len(get_requested_range(header)))
    assert np.array_equal(read(url, label="y").matrix[:, -1], table["x15"])
    assert len(data) < sum(sizes) < 1.05 * len(data)
    assert sum(size > 0 for size in sizes) < 15
    sizes.clear()
    result = read(url, label="y", ignore=tuple(f"x{index}" for index in range(14)), start=(0, 150_000))
    assert result.columns["x15"] == table["x15"].to_pylist()[150_000:]
    assert sum(sizes) < 0.12 * len(data)


@pytest.mark.parametrize("uses_scratch", [True, False])
def test_any_order_of_reads_gives_the_bytes_of_the_objects(s3, tmp_path, monkeypatch, uses_scratch):
    monkeypatch.setattr(read_ahead, "REQUEST_BYTES", 1 << 16)
    monkeypatch.setattr(read_ahead, "_WINDOW_REQUESTS", 2)
    rng = np.random.default_rng(0)
    contents = [rng.bytes(size) for size in (300_001, 1, 500_000, 65_536)]
    paths = [RemotePath(s3.put(str(index), data)) for index, data in enumerate(contents)]
    in_order = [
        (index, start, 50_000) for index, data in enumerate(contents) for start in range(0, len(data), 50_000)
    ]
    reads = in_order + rng.integers(0, (4, 400_000, 200_000), (30, 3)).tolist()
    with (
        read_ahead.ReadAhead(
            paths, read_ahead.plan_sequential_read, 1 << 18, tmp_path if uses_scratch else None
        ),
        ThreadPoolExecutor(3) as executor,
    ):
        results = list(executor.map(lambda item: bytes(paths[item[0]].read_range(*item[1:])), reads))
    assert results == [contents[index][start : start + size] for index, start, size in reads]


def test_a_store_is_reused_until_an_object_changes(s3, cli):
    arguments = "train", s3.url, "--label", "y", "--rounds", 1, "--model", "m.json"
    s3.put("a.csv", "x,y\n1,0\n2,1\n")
    assert cli(*arguments).status == 0
    assert "Using the store" in cli(*arguments).err
    s3.put("a.csv", "x,y\n1,1\n2,0\n")  # The size is the same, and so may the second be.
    assert "Ingesting again" in cli(*arguments).err


@pytest.mark.parametrize("encode", [encode_parquet, encode_csv])
@pytest.mark.parametrize("new_row_count", [20_000, 30_000, 40_000])
def test_an_object_that_is_replaced_during_the_read_is_reported(s3, tmp_path, encode, new_row_count):
    name = "a.parquet" if encode is encode_parquet else "a.csv"
    s3.put(name, encode(make_table(30_000)))
    table = make_table(new_row_count, seed=1)
    call_at_read(s3, name, lambda: s3.put(name, encode(table)))
    with pytest.raises(InputError, match=f"{name} changed while it was read"):
        ooc_boost.ingest(s3.url, "s", label="y")
    assert not (tmp_path / "s/ooc-store.json").exists()
    write_text_file(tmp_path, encode(table), name)
    stores = ooc_boost.ingest(s3.url, "s", label="y"), ooc_boost.ingest(name, "local", label="y")
    assert len({read_data_id(store.path) for store in stores}) == 1


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_denied_object_is_named(s3, cli, tmp_path, method):
    for name in "ab":
        s3.put(f"{name}.parquet", encode_parquet(make_table(10)))
    s3.proxy.on_request = lambda header: FORBIDDEN if re.match(rf"{method} \S+/b.parquet", header) else None
    result = cli("ingest", s3.url, "--store", "s", "--label", "y")
    assert result.status == 2
    assert re.search(rf"Cannot read {s3.url}/b.parquet: .*Check the credentials", result.err)
    assert not (tmp_path / "s/ooc-store.json").exists()


def test_wrong_credentials_are_reported_and_not_repeated(s3, tmp_path, monkeypatch):
    deltalake.write_deltalake("t", make_table(10))
    s3.upload(tmp_path / "t")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy-secret")
    if not s3.server.is_seaweedfs:  # moto checks no signature.
        s3.proxy.on_request = lambda header: FORBIDDEN
    with pytest.raises(AccessDeniedError, match="Check the credentials") as caught:
        ooc_boost.ingest(s3.url, "s", label="y")
    assert not re.search("dummy", str(caught.value))


@pytest.mark.parametrize("url", ["s3://key:hidden/1@bucket/a", "s3://bucket/a?secret_key=hidden"])
@pytest.mark.parametrize("flag", ["data", "--valid", "--model", "--init-model", "--store", "--log"])
def test_credentials_in_a_url_are_refused_and_not_repeated(s3, cli, tmp_path, url, flag):
    write_text_file(tmp_path, "x,y\n1,0\n2,1\n", "a.csv")
    options = {"data": "a.csv", "--label": "y", "--model": "m.json", flag: url}
    result = cli("train", options.pop("data"), *itertools.chain(*options.items()))
    assert result.status == 2
    assert "URL" in result.err
    assert "hidden" not in result.err + result.out + "".join(map(str, tmp_path.rglob("*")))


def test_transient_errors_are_retried(s3):
    s3.put("a.parquet", data := encode_parquet(table := make_table(30_000)))
    failures = ["drop", "unavailable"]

    def on_request(header):
        if failures and len(get_requested_range(header)) == len(data):
            if failures.pop() == "drop":
                raise ConnectionError
            return UNAVAILABLE
        return None

    s3.proxy.on_request = on_request
    assert read(s3.url, label="y").labels == table["y"].to_pylist()
    assert not failures


def test_an_ingest_resumes_after_an_outage(s3, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    for seed in range(8):
        write_text_file(tmp_path / "d", encode_parquet(make_table(30_000, seed)), f"{seed}.parquet")
    s3.upload(tmp_path / "d")
    settings = {"label": "y", "block_rows": 4096, "checkpoint_seconds": 0}
    s3.proxy.on_request = lambda header: (
        UNAVAILABLE if "7.parquet" in header and len(get_requested_range(header)) > 1 << 16 else None
    )
    with pytest.raises(RemoteError, match=r"7\.parquet.*Run the command again"):
        ooc_boost.ingest(s3.url, "s", **settings)
    headers = []
    s3.proxy.on_request = headers.append
    assert (
        "Resuming from block"
        in cli("ingest", s3.url, "--store", "s", "--label", "y", "--block-rows", 4096).err
    )
    assert not [one for one in headers if "0.parquet" in one and len(get_requested_range(one)) > 1 << 16]
    assert read_data_id(tmp_path / "s") == read_data_id(ooc_boost.ingest("d", "local", **settings).path)


def test_a_server_that_restarts_during_the_read_gives_the_right_store(s3, tmp_path):
    write_text_file(tmp_path / "d", encode_parquet(make_table(30_000)), "a.parquet")
    s3.upload(tmp_path / "d")

    def restart_server():
        s3.server.kill()
        s3.server.start()
        if not s3.server.is_seaweedfs:  # moto keeps its objects in memory.
            s3.upload(tmp_path / "d")

    pending = call_at_read(s3, "a.parquet", restart_server)
    stores = ooc_boost.ingest(s3.url, "s", label="y"), ooc_boost.ingest("d", "local", label="y")
    assert not pending
    assert len({read_data_id(store.path) for store in stores}) == 1


def test_models_and_predictions_are_read_and_written(s3, cli, tmp_path):
    table = make_table(500)
    data = s3.put("train.parquet", encode_parquet(table))
    valid = s3.put("valid.csv", encode_csv(make_table(200, seed=1)))
    common = data, "--label", "y", "--valid", valid, "--rounds", 2
    results = [
        cli("train", *common, "--model", f"{s3.url}/m.json", "--log", "log.jsonl"),
        cli("train", *common, "--model", f"{s3.url}/m.json", "--init-model", f"{s3.url}/m.json"),
        cli("eval", f"{s3.url}/m.json", valid),
        cli("inspect", f"{s3.url}/m.json"),
    ]
    for name in "scores.csv", "scores.parquet", "scores.csv", "scores.parquet":
        results.append(cli("predict", f"{s3.url}/m.json", data, "--output", f"{s3.url}/{name}"))
    assert [result.err for result in results if result.status] == []
    model = ooc_boost.Model.load(f"{s3.url}/m.json")
    assert model.n_rounds == 4
    assert np.array_equal(
        pq.read_table(io.BytesIO(s3.get("scores.parquet")))["probability"], model.predict(table)
    )
    assert s3.get("scores.csv").count(b"\n") == 501
    model.save(f"{s3.url}/copy.ubj")
    assert np.array_equal(ooc_boost.Model.load(f"{s3.url}/copy.ubj").predict(data), model.predict(table))
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    written += [s3.get("m.json"), *((result.out + result.err).encode() for result in results)]
    assert not any(key.encode() in content for content in written for key in (ACCESS_KEY, SECRET_KEY))


def test_no_foreign_object_is_replaced(s3, cli):
    data = s3.put("a.csv", "x,y\n1,0\n2,1\n")
    notes = s3.put("notes.csv", "mine\n")
    train = "train", data, "--label", "y", "--rounds", 1, "--model"
    assert "is not a model" in cli(*train, notes).err
    assert "a bucket or a prefix" in cli(*train, s3.url).err
    assert "no bucket" in cli(*train, "s3://absent/m.json").err
    assert cli(*train, "m.json").status == 0
    assert "is not a prediction file" in cli("predict", "m.json", data, "--output", notes).err
    assert "overwrite the input" in cli("predict", "m.json", data, "--output", data, "--overwrite").err
    invalid = s3.put("invalid.csv", "x\n1\n2,3,4\n")
    assert cli("predict", "m.json", invalid, "--output", notes, "--overwrite").status == 2
    assert (s3.get("notes.csv"), s3.get("a.csv")) == (b"mine\n", b"x,y\n1,0\n2,1\n")


@pytest.mark.parametrize("name", ["absent.csv", "absent/*.csv", "*.csv"])
def test_an_absent_source_is_reported(s3, name):
    s3.put("a.parquet", encode_parquet(make_table(5)))
    assert "No object or prefix matches" in get_error_message(f"{s3.url}/{name}", label="y")


def test_another_scheme_is_read_through_its_file_system(tmp_path):
    path = RemotePath("mock:///a.csv")
    path.upload(write_text_file(tmp_path, "x,y\n1,0\n2,1\n", "a.csv"))
    assert read(path.url, label="y").columns == {"x": [1, 2]}
    assert read((tmp_path / "a.csv").as_uri(), label="y").columns == {"x": [1, 2]}


def test_sync_reads_only_the_new_objects(s3):
    for day in range(4):
        s3.put(f"{day}.parquet", encode_parquet(make_table(20_000, day)))
    ooc_boost.ingest(s3.url, "s", label="y")
    s3.delete("0.parquet")
    s3.put("4.parquet", encode_parquet(make_table(20_000, 4)))
    with pytest.raises(InputError, match="files that are gone"):
        ooc_boost.train(s3.url, store="s", label="y")
    headers = []
    s3.proxy.on_request = headers.append
    store = ooc_boost.ingest(s3.url, "s", sync=True)
    fetched = {
        re.search(r"(\d)\.parquet", one)[1] for one in headers if len(get_requested_range(one)) > 1 << 16
    }
    assert fetched == {"4"}
    settings = {"tree_method": "exact", "feature": ["x0", "x1", "day"]}
    assert train_trees(store, **settings) == train_trees(s3.url, **settings)


def test_tune_writes_its_model_and_config(s3):
    data = s3.put("a.parquet", encode_parquet(make_table(500)))
    result = ooc_boost.tune(data, label="y", trials=2, rounds=2, model=f"{s3.url}/m.json")
    assert ooc_boost.Model.load(f"{s3.url}/m.json").n_rounds == result.model.n_rounds
    assert b"max_depth = " in s3.get("m.toml")


def test_a_deletion_vector_is_applied_to_a_table_in_s3(s3, tmp_path):
    deltalake.write_deltalake("t", make_table(5), configuration={"delta.enableDeletionVectors": "true"})
    add_deletion_vector(tmp_path / "t", [1, 3])
    assert (
        read(s3.upload(tmp_path / "t"), label="y").columns["x0"]
        == make_table(5)["x0"].take([0, 2, 4]).to_pylist()
    )
