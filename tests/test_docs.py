"""The manual's examples run, its commands parse and its links lead somewhere."""

import os
import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ooc_boost
from ooc_boost.cli.main import parse_arguments
from ooc_boost.params import Settings
from tools import parameters

ROOT = Path(__file__).parent.parent
PAGES = sorted(str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# The other pages' examples speak of the reader's own files and disks.
RUNNABLE = [
    "README.md",
    *(f"docs/{name}.md" for name in ("walkthrough", "python", "from-xgboost", "models", "selection")),
    *(f"docs/{name}.md" for name in ("explaining", "monitoring", "serving")),
]
COMMAND = r"^(?:\$ |mpiexec .*|srun .*)?ooc-boost ([a-z-]+ .*)$"


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def find_examples(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", read_page(page), re.MULTILINE | re.DOTALL)


def split_commands(script):
    return [shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines()]


@pytest.fixture
def users_files():
    x = np.random.default_rng(0).normal(size=500)
    table = pa.table({"id": np.arange(500), "x": x, "y": x > 0})
    Path("data").mkdir()
    for name in ("data/part.parquet", "test.parquet"):
        pq.write_table(table, name)
    ooc_boost.train(table, label="y", rounds=2, model="model.json")


@pytest.mark.parametrize("page", RUNNABLE)
def test_examples_run(page, cli, users_files):
    names, n_run = {}, 0
    for language, code in find_examples(page):
        if language == "python":
            exec(compile(code, page, "exec"), names)
            n_run += 1
        for program, *arguments in split_commands(code) if language == "sh" else ():
            if program == "cd":
                os.chdir(*arguments)
            elif program == "ooc-boost":
                ran = cli(*arguments)
                assert ran.status == 0, (arguments, ran.err)
                n_run += 1
    assert n_run


def test_commands_and_configs_are_understood():
    """Commands count in any code block, also after a prompt or a launcher such as mpiexec."""
    checked_pages = set()
    for page in PAGES:
        for language, code in find_examples(page):
            if language == "toml":
                Settings.read(tomllib.loads(code))
            for command in re.findall(COMMAND, code.replace("\\\n", " "), re.MULTILINE):
                parse_arguments(shlex.split(command, comments=True))
                checked_pages.add(page)
    assert checked_pages >= {"README.md", "docs/disks.md", "docs/memory.md", "docs/mpi.md", "docs/stores.md"}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", read_page(page)):
        target = (ROOT / page).parent / path if path else ROOT / page
        headings = (
            re.findall(r"^#+ (.*)", read_page(target), re.MULTILINE) if anchor and target.exists() else ()
        )
        anchors = ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]
        if not target.exists() or anchor not in anchors:
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    assert [
        page for page in PAGES if page != "README.md" and f"]({page})" not in read_page("README.md")
    ] == []


def test_the_page_of_parameters_is_current():
    assert read_page("docs/parameters.md") == parameters.render_page(), "Run python -m tools.parameters"
