import numpy as np
import pytest

from ooc_boost.data.batch import Strings, Targets
from ooc_boost.errors import InputError
from ooc_boost.scoring import encode_labels

NAMES = Strings.from_iterable([b"yes", b"unused", b"no"])


@pytest.mark.parametrize(
    ("labels", "names", "classes", "expected"),
    [
        ([1, -1, 1], None, (-1.0, 1.0), [1, 0, 1]),
        ([1, 0], None, (False, True), [1, 0]),
        ([2**24 + 1, 7, 2**24], None, (2.0**24, 2.0**24 + 1, 7.0), [1, 2, 0]),
        ([0, 2, 0], NAMES, ("no", "yes"), [1, 0, 1]),
        ([0.5, -3], None, None, [0.5, -3]),
        ([], None, (0.0, 1.0), []),
    ],
)
def test_labels_become_class_numbers(labels, names, classes, expected):
    numbers = encode_labels(Targets(np.array(labels, float), label_names=names), classes)
    assert (numbers.dtype, numbers.tolist()) == (np.float32, expected)


@pytest.mark.parametrize(
    ("names", "classes", "message"),
    [
        (None, (-1.0, 0.0), r"Row 2: the label 1 is not one of the model's classes \(-1, 0\)"),
        (NAMES, ("no", "yes"), r"Row 2: the label 'unused' is not one .*\('no', 'yes'\)"),
        (None, ("no", "yes"), "Row 1: the label 0 is not one"),
        (NAMES, None, "labels are text"),
    ],
)
def test_unknown_labels_are_named(names, classes, message):
    with pytest.raises(InputError, match=message):
        encode_labels(Targets(np.array([0.0, 1.0]), label_names=names), classes)
