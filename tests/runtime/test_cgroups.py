"""Default threads and memory respect control groups, whose files are mocked, and OMP_NUM_THREADS."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from ooc_boost.params import Resources
from ooc_boost.runtime import cgroups
from ooc_boost.runtime.memory import MIB, Budget, count_usable_cores, get_available_memory

GIB = 1024 * MIB
VERSION_2 = "0::/jobs/job", ["/ {root}/v2 rw - cgroup2 cgroup2 rw"]
VERSION_1 = (
    "4:memory:/for-memory\n2:cpu,cpuacct:/for-cpu\n1:cpuset:/other\n0::/",
    [
        "/ {root}/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct",
        "/ {root}/memory rw - cgroup cgroup rw,memory",
    ],
)
CONTAINER = "4:memory:/docker/abc", ["/docker/abc {root}/memory ro - cgroup cgroup rw,memory"]


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    """The machine has 16 CPUs and 64 GiB."""
    monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr("os.process_cpu_count", lambda: 16)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def write_files(layout, contents):
        groups, mounts = layout
        mountinfo = "".join(f"30 20 0:30 {mount.format(root=tmp_path)}\n" for mount in mounts)
        for name, text in {"cgroup": groups, "mountinfo": mountinfo, **contents}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{text}\n")
        cgroups._read_limits.cache_clear()

    yield write_files
    cgroups._read_limits.cache_clear()


@pytest.mark.parametrize(
    ("layout", "contents", "expected"),
    [
        (VERSION_2, {"v2/jobs/job/cpu.max": "50000 100000"}, 1),
        (VERSION_2, {"v2/jobs/job/cpu.max": "max 100000"}, 16),
        (VERSION_2, {"v2/jobs/job/cpu.max": "max 100000", "v2/jobs/cpu.max": "250000 100000"}, 3),
        (VERSION_2, {"v2/jobs/job/cpu.max": "6400000 100000"}, 16),
        (
            VERSION_1,
            {"cpu,cpuacct/for-cpu/cpu.cfs_quota_us": 400, "cpu,cpuacct/for-cpu/cpu.cfs_period_us": 100},
            4,
        ),
        (VERSION_1, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100}, 16),
    ],
)
def test_cpu_quota(mock_cgroups, layout, contents, expected):
    mock_cgroups(layout, contents)
    assert (
        count_usable_cores() == Budget.from_resources(Resources(), whole_process=False).n_threads == expected
    )


@pytest.mark.parametrize(
    ("layout", "contents", "expected"),
    [
        (VERSION_2, {"v2/jobs/job/memory.max": 2 * GIB, "v2/jobs/job/memory.current": 1946 * MIB}, 102 * MIB),
        (VERSION_2, {"v2/jobs/job/memory.max": "max", "v2/jobs/job/memory.high": GIB}, GIB),
        (VERSION_2, {"v2/jobs/job/memory.high": GIB, "v2/jobs/job/memory.current": 2 * GIB}, 0),
        (VERSION_2, {"v2/jobs/job/memory.max": "max", "v2/jobs/job/memory.current": GIB}, 64 * GIB),
        (
            VERSION_2,
            {
                "v2/jobs/memory.max": 4 * GIB,
                "v2/jobs/memory.current": 4 * GIB,
                "v2/jobs/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}",
            },
            3 * GIB,
        ),
        (
            VERSION_1,
            {
                "memory/for-memory/memory.limit_in_bytes": 4 * GIB,
                "memory/for-memory/memory.usage_in_bytes": 3 * GIB,
                "memory/for-memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
                "memory/for-cpu/memory.limit_in_bytes": GIB,
                "memory/memory.limit_in_bytes": 9223372036854771712,
            },
            2 * GIB,
        ),
        (CONTAINER, {"memory/memory.limit_in_bytes": GIB}, GIB),
    ],
)
def test_memory_limit_less_usage(mock_cgroups, layout, contents, expected):
    mock_cgroups(layout, contents)
    assert get_available_memory() == expected
    assert Budget.from_resources(Resources(), whole_process=False).limit == expected // 2


@pytest.mark.parametrize(("value", "expected"), [("1", 1), ("4,2", 4), ("99", 16), ("0", 16), ("many", 16)])
def test_omp_num_threads_sets_only_the_default(mock_cgroups, monkeypatch, value, expected):
    mock_cgroups(VERSION_2, {})
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert Budget.from_resources(Resources(), whole_process=False).n_threads == expected
    assert Budget.from_resources(Resources(threads=5), whole_process=False).n_threads == 5


def test_local_ranks_share_the_quota(mock_cgroups):
    mock_cgroups(VERSION_2, {"v2/jobs/cpu.max": "800000 100000"})
    assert count_usable_cores(4) == 2
