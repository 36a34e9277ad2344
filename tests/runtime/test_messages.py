"""Errors name the caller's interface, and never put control characters on a terminal."""

import ast
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import ooc_boost
from ooc_boost.errors import InputError
from ooc_boost.runtime.messages import rewrite_flags
from tests.store.support import make_small_store

ESCAPE = "\x1b[2J"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass --ignore a.", 'Pass ignore=["a"].'),
        ("Pass --ignore a --ignore 'b c' --ignore=-d to go on.", 'Pass ignore=["a", "b c", "-d"] to go on.'),
        (
            "Pass --na-values '' to keep it, or --na-values NA to drop it.",
            'Pass na_values=[""] to keep it, or na_values=["NA"] to drop it.',
        ),
        (
            r"""Pass --escape '\'; or --quote none; or --quote '"'.""",
            r'Pass escape="\\"; or quote="none"; or quote="\"".',
        ),
        ("Pass --no-escape-formulas.", "Pass escape_formulas=False."),
        ("Pass --ignore a.b to skip it.", 'Pass ignore=["a.b"] to skip it.'),
        ("Use --categorical to or --ignore to.", 'Use categorical=["to"] or ignore=["to"].'),
        ("Pass --drop-unlabelled to skip them.", "Pass drop_unlabelled=True to skip them."),
        ("The least is --memory 700MiB.", 'The least is memory="700MiB".'),
        ("Pass --no-header, or --no-pin-pages.", "Pass no_header=True, or pin_pages=False."),
        ("Pass --skip-lines 2 or --decimal ','.", 'Pass skip_lines=2 or decimal=",".'),
        ("Try `--tree-method hist --subsample 0.25`.", 'Try `tree_method="hist", subsample=0.25`.'),
        ("Use `--pin-pages`. Or --ignore No. to `fix`.", 'Use `pin_pages=True`. Or ignore=["No."] to `fix`.'),
        ("More `--memory` helps.", "More `memory` helps."),
        ("Raise --memory by 5 MiB.", "Raise `memory` by 5 MiB."),
        ("Check --ignore and the format.", "Check `ignore` and the format."),
        ("Leave out --shard and --codec.", "Leave out `shard` and `codec`."),
        ("Check the --weight column.", "Check the `weight` column."),
        ("Give --store a new directory.", "Give `store` a new directory."),
        ("The model's --label isn't set.", "The model's `label` isn't set."),
        (
            "Run `ooc-boost ingest --overwrite`, or use --append.",
            "Run `ooc-boost ingest --overwrite`, or use append=True.",
        ),
        (
            "No column 'a --label b' or \"it's --x\" in d/--keep.csv.",
            "No column 'a --label b' or \"it's --x\" in d/--keep.csv.",
        ),
    ],
)
def test_flags_become_keyword_arguments(message, expected):
    assert rewrite_flags(message) == rewrite_flags(expected) == expected


@pytest.mark.parametrize(
    "name", ["a b", "it's", 'say "x"', "a,b", "größe", "x --label y", "a\\b", "1", "`a`", "a.", "-x"]
)
def test_shell_quoted_values_round_trip(name):
    rewritten = rewrite_flags(f"Pass --ignore {shlex.quote(name)}.")
    assert ast.literal_eval(rewritten.removeprefix("Pass ignore=").removesuffix(".")) == [name]
    assert rewrite_flags(rewritten) == rewritten


def test_python_hints_work_when_followed():
    Path("rows.csv").write_text("x,y\n1,0\n2,\n3,1\n")
    settings = {"label": "y", "rounds": 1, "memory": "1MiB"}
    for keyword in ("memory", "drop_unlabelled"):
        with pytest.raises(InputError) as caught:
            ooc_boost.train("rows.csv", **settings)
        settings[keyword] = ast.literal_eval(re.search(rf'{keyword}=(True|"\w+")', str(caught.value))[1])
    assert ooc_boost.train("rows.csv", **settings).n_rounds == 1


def test_every_entry_point_converts_its_errors():
    store = make_small_store()
    model = ooc_boost.train(store, rounds=1)
    Path("notes.txt").write_text("notes")
    calls = [
        lambda: ooc_boost.ingest("data", "store", append=True, overwrite=True),
        lambda: ooc_boost.train(store, early_stopping_rounds=1),
        lambda: ooc_boost.plan(store, early_stopping_rounds=1),
        lambda: ooc_boost.cv(store, valid_fraction=0.1),
        lambda: ooc_boost.fold_numbers(store, fold_by="group"),
        lambda: ooc_boost.reshard(store),
        lambda: ooc_boost.bench_codecs(store, csv="notes.txt"),
        lambda: ooc_boost.tune_shards(["."], output="notes.txt"),
        lambda: store.verify(memory=1),
        lambda: model.save("notes.txt"),
        lambda: model.predict_to_file(store, "p.csv", keep="day"),
    ]
    for call in calls:
        with pytest.raises(InputError, match=r"`\w+`|\w=") as caught:
            call()
        assert "--" not in str(caught.value)


def test_the_command_line_keeps_flags(cli):
    assert "--append or --overwrite" in cli("ingest", "d", "--store", "s", "--append", "--overwrite").err


def test_control_characters_are_escaped_in_all_output(cli):
    rows = "".join(f"{value},{value > 0:d}\n" for value in np.linspace(-1, 1, 20))
    Path(f"{ESCAPE}.csv").write_text(f"x{ESCAPE},y\n{rows}")
    train = "train", f"{ESCAPE}.csv", "--rounds", 1, "--model"
    commands = [
        (*train, "m.json", "--label", "x"),
        (*train, f"{ESCAPE}.json", "--label", "y", "--store", ESCAPE),
        (*train, "m.json", f"--{ESCAPE}"),
        ("predict", f"{ESCAPE}.json", f"{ESCAPE}.parquet", "--output", "p.csv"),
    ]
    for command in commands:
        result = cli(*command)
        assert "\x1b" not in result.out + result.err
        assert r"\x1b[2J" in result.out + result.err
    with pytest.raises(InputError, match=re.escape(r"\x1b[2J.csv")):
        ooc_boost.train(f"{ESCAPE}.csv", label="x")
