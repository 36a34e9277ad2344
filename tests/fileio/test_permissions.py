"""What is made from a file is no more readable than it, and replacing an output keeps its mode and links."""

import os
import stat
from pathlib import Path

import pytest

import ooc_boost
from ooc_boost.fileio.permissions import OWNER_ONLY, UNRESTRICTED, Permissions, create_file
from tests.store.support import make_small_store, make_small_table, train_trees, write_parquet


@pytest.fixture(autouse=True)
def default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def get_store_modes():
    """By kind of file. Lock files are empty, and `owner` holds only the store's path."""
    paths = [*Path().rglob("*.ooc"), *Path().rglob("ooc-*.json")]
    return {(path.name.partition("-")[0], get_mode(path)) for path in paths}


@pytest.mark.parametrize(("source_mode", "expected"), [(0o600, 0o600), (0o440, 0o640), (0o444, 0o644)])
def test_stores_checkpoints_and_models_follow_their_sources(source_mode, expected):
    write_parquet("data/1.parquet")
    Path(write_parquet("data/2.parquet", make_small_table(seed=1))).chmod(source_mode)
    checkpoint_modes = []

    def record_mode(_):
        checkpoint_modes.extend(map(get_mode, Path().glob("*.checkpoint")))

    options = {"label": "y", "store": "store", "shard": ["a", "b"], "checkpoint_seconds": 0, "rounds": 2}
    model = ooc_boost.train("data", model="m.json", callbacks=[record_mode], **options)
    assert get_store_modes() == {(kind, expected) for kind in ("ooc", "blocks", "pages", "layout.ooc")}
    assert checkpoint_modes == [expected]

    Path("data").rename("moved")
    ooc_boost.reshard("store", shard=["c"], codec="lz4")
    with pytest.warns(ooc_boost.OocBoostWarning):
        ooc_boost.cv("store", folds=2, rounds=1).models[0].save("fold.json")
    assert {mode for _, mode in get_store_modes()} == {expected}
    model.save("saved.json")
    ooc_boost.Model.load("m.json").save("loaded.json")
    train_trees("moved/1.parquet", label="y", init_model="m.json", model="continued.json")
    assert [get_mode(path) for path in Path().glob("*.json")] == [expected] * 5


def test_appending_a_private_file_restricts_what_holds_its_rows():
    train_trees(make_small_store(), model="m.json")
    old_files = set(Path().rglob("*.ooc"))
    Path(write_parquet("data/2.parquet", make_small_table(seed=1))).chmod(0o600)
    train_trees(make_small_store(append=True), model="m.json")
    new_files = set(Path().rglob("*.ooc")) - old_files
    assert len(new_files) >= 3
    assert set(map(get_mode, [*new_files, "store/ooc-store.json", "m.json"])) == {0o600}


def test_group_access_is_only_for_the_group_of_the_source(monkeypatch):
    other_group = Permissions(0o770, os.getegid() + 1)
    assert other_group & UNRESTRICTED == UNRESTRICTED & other_group == other_group
    assert other_group & Permissions(0o770, os.getegid()) == OWNER_ONLY

    def raise_permission_error(*_):
        raise PermissionError

    monkeypatch.setattr(os, "fchown", raise_permission_error)
    create_file(Path("file"), other_group).close()
    assert get_mode("file") == 0o600


COMMANDS = {
    "out.json": "train store --rounds 1 --model out.json",
    "out.jsonl": "train store --rounds 1 --model m.json --log out.jsonl",
    "out.csv": "predict m.json data --output out.csv",
    "out.parquet": "predict m.json data --output out.parquet",
}


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize("mode", [0o600, 0o664])
@pytest.mark.parametrize("is_link", [False, True])
def test_a_replaced_output_keeps_its_mode_and_its_link(cli, name, mode, is_link):
    train_trees(make_small_store(), model="m.json")
    target = Path("elsewhere/target" if is_link else name)
    Path("elsewhere").mkdir()
    target.touch()
    target.chmod(mode)
    if is_link:
        Path(name).symlink_to(target)
    assert cli(*COMMANDS[name].split()).status == 0
    assert (Path(name).is_symlink(), get_mode(target), target.stat().st_size > 0) == (is_link, mode, True)
    assert list(Path("elsewhere").iterdir()) == ([target] if is_link else [])


def test_a_dangling_link_gets_its_target():
    Path("m.json").symlink_to("v2.json")
    train_trees(make_small_store(), model="m.json")
    assert Path("m.json").is_symlink()
    assert ooc_boost.Model.load("v2.json").n_rounds == 2
