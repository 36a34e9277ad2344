import pyarrow as pa
import pytest

import ooc_boost


def collect_warnings(recwarn, *names):
    cities = list(names) * 20
    ooc_boost.train(
        pa.table({"city": cities, "town": cities, "y": range(len(cities))}), label="y", rounds=1, quiet=False
    )
    return " ".join(str(entry.message) for entry in recwarn)


@pytest.mark.parametrize(
    "pair",
    [
        ("Lyon", "LYON"),
        ("250", "250.0"),
        ("New York", " New York "),
        ("New York", "New\N{NO-BREAK SPACE}York"),
        ("Z\u00fcrich", "Zu\u0308rich"),
    ],
)
def test_categories_that_read_the_same_are_named(recwarn, pair):
    messages = collect_warnings(recwarn, "Oslo", *pair)
    assert all(
        words in messages for words in ("'city' has both", *map(ascii, pair), "1 more of the columns has")
    )


def test_distinct_categories_get_no_warning(recwarn):
    assert "has both" not in collect_warnings(recwarn, "New York", "NewYork", "Z\u00fcrich", "Zurich")
