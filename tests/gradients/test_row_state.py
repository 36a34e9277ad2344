from contextlib import closing

import numpy as np
import pytest

from ooc_boost.gradients.row_state import ROWS, RowState, compute_page_state_sizes

FIELDS = {
    "margin": (np.float32, (3, ROWS)),
    "label": (np.float32, (ROWS,)),
    "node": (np.uint16, (3, ROWS)),
    "gradient:narrow": (np.int16, (3, ROWS, 2)),
}
PAGE_ROW_OFFSETS = np.cumsum([0, 1000, 1000, 37, 1000, 512, 1000, 1])
TOTAL_BYTES = sum(compute_page_state_sizes(FIELDS, PAGE_ROW_OFFSETS))


@pytest.mark.parametrize("fraction", [0, 0.1, 0.3, 0.6, 0.99, 1])
def test_stored_fields_are_loaded_unchanged_under_any_memory_limit(tmp_path, fraction):
    rng = np.random.default_rng(0)
    expected = {}
    with closing(RowState(FIELDS, PAGE_ROW_OFFSETS, int(fraction * TOTAL_BYTES), 2, tmp_path)) as state:
        assert TOTAL_BYTES - state.spilled_bytes <= fraction * TOTAL_BYTES
        assert (state.spilled_bytes == 0) == (fraction == 1)
        for step in range(200):
            page = step if step < state.n_pages else rng.integers(state.n_pages)
            names = [name for name in FIELDS if step < state.n_pages or rng.random() < 0.5]
            page_state = state.load_page_state(
                step % 2, page, [name for name in names if (page, name) in expected]
            )
            for name in names:
                if (page, name) in expected:
                    assert np.array_equal(page_state[name], expected[page, name])
                    assert np.array_equal(state.read_field(page, name), expected[page, name])
                values = rng.integers(0, rng.choice([2, 256, 257, 1000]), page_state[name].shape)
                page_state[name][:] = expected[page, name] = values
            state.store_page_state(page, page_state, names)


def test_nodes_and_gradients_are_the_last_to_spill(tmp_path):
    per_pass_fields = ["node", "gradient:narrow"]
    memory = sum(compute_page_state_sizes({name: FIELDS[name] for name in per_pass_fields}, PAGE_ROW_OFFSETS))
    with closing(RowState(FIELDS, PAGE_ROW_OFFSETS, memory, 1, tmp_path)) as state:
        for page in range(state.n_pages):
            state.store_page_state(page, state.load_page_state(0, page, per_pass_fields), per_pass_fields)
        assert state.spilled_bytes > 0
        assert state.bytes_moved == 0


@pytest.mark.parametrize(
    ("name", "value", "bytes_per_value"),
    [
        ("node", 255, 1),
        ("node", 256, 2),
        ("label", 9, 1),
        ("label", 0.5, 4),
        ("label", -1, 4),
        ("label", 1e30, 4),
    ],
)
def test_small_whole_numbers_are_spilled_as_bytes(tmp_path, name, value, bytes_per_value):
    with closing(RowState(FIELDS, PAGE_ROW_OFFSETS, 0, 1, tmp_path)) as state:
        page_state = state.load_page_state(0, 0, [])
        page_state[name][:] = 0
        page_state[name][..., -1] = value
        expected = page_state[name].copy()
        state.store_page_state(0, page_state, [name])
        assert state.bytes_moved == expected.size * bytes_per_value
        assert np.array_equal(state.read_field(0, name), expected)
