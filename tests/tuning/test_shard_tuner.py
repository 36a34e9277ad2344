import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import ooc_boost
from ooc_boost.api.tuning import reshard
from ooc_boost.errors import InputError
from ooc_boost.params import Settings
from ooc_boost.params.values import Shard
from ooc_boost.pipeline import disk_probe
from ooc_boost.pipeline.devices import Volume, find_drives, inspect_volume
from ooc_boost.tuning import shard_tuner
from ooc_boost.tuning.layout_file import format_layout_toml

QUICK = "--probe-size", "8MiB", "--seconds", 0.005


def make_volume(file_system, free_bytes):
    return Volume(Path(), file_system, frozenset(), False, free_bytes)


@pytest.fixture
def modelled_disks(monkeypatch):
    """`fast` gives 100 MB/s for each read in flight, up to 400; any other gives 100. `ram` is in RAM."""

    def simulate_rates(loads, read_size, seconds):
        return [
            1e8 * (min(load.reads_in_flight, 4) if load.probe.volume.directory.name == "fast" else 1)
            for load in loads
        ]

    monkeypatch.setattr(shard_tuner, "measure_read_rates", simulate_rates)
    monkeypatch.setattr(
        shard_tuner, "inspect_volume", lambda path: replace(inspect_volume(path), in_ram=path.name == "ram")
    )
    for name in ("fast", "slow", "ram"):
        Path(name).mkdir()


def test_the_layout_follows_the_disks_and_ingest_takes_it(modelled_disks, cli):
    result = cli("tune-shards", "fast", "slow", "ram", "--output", "layout.toml", *QUICK)
    shards = Settings.read({}, "layout.toml").store.shard
    assert [(shard.path.name, shard.weight, shard.reads_in_flight) for shard in shards] == [
        ("fast", 4, 4),
        ("slow", 1, 1),
    ]
    assert all(shard.ring_depth > shard.reads_in_flight for shard in shards)
    assert "ram is in RAM" in result.out
    assert "slow is on the same device as" in result.out

    values = np.random.default_rng(0).random((1000, 2))
    store = ooc_boost.ingest((values, values[:, 0]), "store", config="layout.toml", block_rows=100)
    assert [shard.n_blocks for shard in reshard(store, config="layout.toml").shards] == [8, 2]


def test_real_reads_keep_to_their_limits_and_leave_nothing(cli):
    Path("a").mkdir()
    limits = "--read-limit", "400MB", "--read-limit", "new/b=200MB"
    result = cli("tune-shards", "a", "new/b", *limits, *QUICK, "--json").json
    for entry, limit in zip(result["directories"], (400e6, 200e6), strict=True):
        assert len(entry["trials"]) == 12
        assert all(0 < trial["bytes_per_second"] <= limit for trial in entry["trials"])
    assert [entry["read_limit"] for entry in result["shards"]] == [400e6, 200e6]
    assert any("does not exist yet" in message for message in result["remarks"])
    assert list(Path().rglob("*")) == [Path("a")]


def test_a_file_system_without_direct_io_is_still_measured(cli, monkeypatch):
    monkeypatch.setattr(disk_probe, "open_direct", lambda _: None)
    (measurement,) = cli("tune-shards", ".", *QUICK, "--json").json["directories"]
    assert measurement["alone"] > 0
    assert not measurement["direct_io"]


def test_a_small_disk_gets_what_fits_and_the_others_share_the_rest():
    volumes = [make_volume(1, 200), make_volume(2, 10**6), make_volume(3, 10**6)]
    assert shard_tuner.compute_fractions([6, 3, 1], volumes, None) == pytest.approx([0.6, 0.3, 0.1])
    assert shard_tuner.compute_fractions([6, 3, 1], volumes, 950) == pytest.approx([0.2, 0.6, 0.2])
    # Two directories of one file system have its free space once.
    assert shard_tuner.compute_fractions([3, 3, 1], [volumes[0], *volumes[:2]], 950) == pytest.approx(
        [0.1, 0.1, 0.8]
    )
    with pytest.raises(InputError, match="less than --store-size"):
        shard_tuner.compute_fractions([1, 1], [volumes[0], volumes[0]], 300)


def test_drives_are_found_through_partitions_and_volumes(tmp_path):
    for partition in ("sda/sda1", "sdb/sdb2"):
        (tmp_path / partition).mkdir(parents=True)
        (tmp_path / partition / "partition").touch()
        (tmp_path / "dm-0/slaves").mkdir(parents=True, exist_ok=True)
        (tmp_path / "dm-0/slaves" / Path(partition).name).symlink_to(tmp_path / partition)
    assert find_drives(tmp_path / "dm-0") == {"sda", "sdb"}
    assert find_drives(tmp_path / "sda/sda1") == {"sda"}
    assert find_drives(tmp_path / "0:45") == set()


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a tmpfs")
def test_ram_is_noticed():
    assert inspect_volume(Path("/dev/shm/not/there")).in_ram


def test_any_path_survives_the_layout_file():
    shards = (Shard(Path('/a "b"\\c\n=2/é😀\x7f'), 1.25, 2, 9, 10**8), Shard(Path("/d")))
    Path("layout.toml").write_text(format_layout_toml(shards), encoding="utf-8")
    assert Settings.read({}, "layout.toml").store.shard == shards


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "directories to measure"),
        ((".", "./"), "named twice"),
        (("notes.toml",), "is a file"),
        ((".", "--output", "notes.toml"), "--overwrite"),
        ((".", "--read-limit", "other=5MB"), "not among the directories"),
        ((".", "--read-limit", "fast"), "size such as"),
        ((".", "--read-limit", "50"), "its unit"),
        ((".", "--seconds", "1e9"), "at most 60"),
        ((".", "--store-size", "9000000TB"), "less than --store-size"),
    ],
)
def test_refusals(arguments, cause, cli):
    Path("notes.toml").write_text("mine = true")
    result = cli("tune-shards", *arguments)
    assert (result.status, Path("notes.toml").read_text()) == (2, "mine = true")
    assert cause in result.err


def test_a_nearly_full_disk_is_not_filled(cli, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10 << 20))
    assert "Measuring needs" in cli("tune-shards", ".").err
    assert not list(Path().iterdir())


def test_the_disk_time_of_a_round_excludes_pinned_pages(cli, monkeypatch):
    monkeypatch.setattr(shard_tuner, "measure_read_rates", lambda loads, *_: [100e6] * len(loads))

    def get_read_report(*flags):
        return cli("tune-shards", ".", *QUICK, "--pages-size", "8GB", *flags, "--json").json["remarks"][-1]

    assert "7.5 GiB in 80 s" in get_read_report()
    assert "for 16 rounds, it reads for 5 s" in get_read_report()
    assert "for 4 rounds, it reads for 20 s" in get_read_report("--resample-interval", 4)
    # Optional libraries that other tests have imported take up to 80 MiB of the limit.
    assert re.search(r"at least 3\.[89] GiB", get_read_report("--memory", "4GiB", "--threads", 1))
    assert "read only once" in get_read_report("--memory", "9GB")
