"""A table with every kind of column that a filter can read, and random expressions over it."""

import numpy as np
import pandas as pd

COUNTRIES = ["DE", "FR", "US", "Österreich", "a&b|c"]
FIRST_DAY = pd.Timestamp("2025-02-01")


def create_frame(row_count=1200, seed=0):
    """`row` is the row's index. The days ascend, so that filters exclude whole blocks."""
    rng = np.random.default_rng(seed)

    def drop_some(values):
        return pd.Series(values).where(rng.random(row_count) > 0.15)

    frame = pd.DataFrame(
        {
            "row": np.arange(row_count),
            "day": FIRST_DAY + pd.to_timedelta(np.arange(row_count) * 12 // row_count, "D"),
            "seen": drop_some(
                FIRST_DAY + pd.to_timedelta(rng.integers(12 * 86_400_000, size=row_count), "ms")
            ),
            "count": rng.integers(-5, 20, row_count),
            "stock": drop_some(rng.integers(0, 10, row_count)),
            "unit price": drop_some(rng.integers(0, 60, row_count) / 10),
            "x": drop_some(rng.normal(size=row_count)),
            "narrow": rng.normal(size=row_count).astype(np.float32),
            "serial": 2**40 + rng.integers(50, size=row_count),
            "country": drop_some(rng.choice(COUNTRIES, row_count)),
            "origin": drop_some(rng.choice(COUNTRIES[1:], row_count)),
            "member": rng.random(row_count) < 0.4,
            "customer": [f"c{index}" for index in rng.integers(40, size=row_count)],
            "w": rng.integers(1, 30, row_count) / 10,
        }
    )
    frame["y"] = (frame["count"] % 3 + frame["x"].fillna(0).round() + 2 * frame["member"]) / 4
    return frame


def draw_condition(rng):
    def choose(*options):
        return options[rng.integers(len(options))]

    comparison = choose("<", "<=", ">", ">=", "==", "!=")
    order = choose("<", "<=", ">", ">=")
    integer, tenths = int(rng.integers(-2, 12)), int(rng.integers(60)) / 10
    date = f"'2025-02-{rng.integers(1, 13):02d}{choose('', ' 08:30', 'T11:22:33.250')}'"
    names = [choose(*COUNTRIES, "absent") for _ in range(rng.integers(4))]
    membership = choose("in", "not in")
    return choose(
        f"{choose('count', 'stock', 'x', 'narrow')} {comparison} {integer}",
        f"{tenths} {comparison} {choose('`unit price`', 'w', 'y', 'x', 'narrow')}",
        f"{integer} {choose('<', '<=')} {choose('count', 'stock')} {choose('<', '<=')} {integer + 5}",
        f"row {order} {rng.integers(1200)}",
        f"serial {comparison} {2**40 + integer}",
        f"{choose('day', 'seen')} {order} {date}",
        f"seen {order} day",
        f"{choose('count', 'x', '`unit price`')} {comparison} {choose('stock', 'w', 'y')}",
        f"count {choose('+', '-', '*', '/', '//', '%')} stock {comparison} {integer}",
        f"count ** 2 - 3 * stock {comparison} -{abs(integer)}",
        f"abs(x) * 2 + narrow / 3 {order} {tenths}",
        f"serial % 7 {comparison} 3",
        f"country {comparison} {choose(*COUNTRIES, 'E')!r}",
        f"country {comparison} origin",
        f"country {membership} {names}",
        f"{choose('count', 'stock', '`unit price`')} {membership} ({integer}, {tenths}, 3)",
        f"stock {choose('==', '!=')} [{integer}, 1]",
        f"origin.isin({names})",
        f"`unit price`.between(1.2, {tenths}{choose('', ', inclusive="neither"', ', "left"')})",
        f"{choose('x', 'country', 'seen', 'count', '`unit price`')}.{choose('isna', 'notna')}()",
        choose("member", "~member", "not member", "member == True"),
    )


def draw_expression(rng, depth=2):
    if depth == 0 or rng.random() < 0.3:
        return draw_condition(rng)
    left, right = (draw_expression(rng, depth - 1) for _ in range(2))
    template = rng.choice(
        ["{} and {}", "{} or {}", "{} & {}", "{} | {}", "({}) & ({})", "~({} | {})", "not ({}) or {}"]
    )
    return str(template).format(left, right)
