import pyarrow.parquet as pq
import pytest

from tests.datasets import get_ignored_columns, make_mixed_table


@pytest.fixture
def files():
    """train.parquet and test.parquet, with the binary label `yes`."""
    table = make_mixed_table(2000).drop_columns(get_ignored_columns("yes"))
    pq.write_table(table[:1500], "train.parquet")
    pq.write_table(table[1500:], "test.parquet")


@pytest.fixture
def trained(cli, files):
    """m.json, and what its training printed."""
    command = "train train.parquet --label yes --model m.json --rounds 4 --valid test.parquet --json"
    return cli(*command.split()).json
