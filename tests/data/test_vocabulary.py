import numpy as np
import pytest

from ooc_boost.data.batch import Strings
from ooc_boost.data.vocabulary import Vocabulary, _probe


@pytest.mark.parametrize("n_names", [0, 1, 2, 100, 5000])
def test_codes_agree_with_a_dict(n_names):
    rng = np.random.default_rng(n_names)
    pool = list(dict.fromkeys(rng.bytes(rng.integers(5)) for _ in range(3 * n_names + 5)))
    names = pool[:n_names]
    expected = {name: code for code, name in enumerate(names)}
    queries = [pool[index] for index in rng.permutation(len(pool))]
    vocabulary = Vocabulary(Strings.from_iterable(names))
    codes = vocabulary.lookup_codes(Strings.from_iterable(queries))
    assert codes.dtype == np.int32
    assert codes.tolist() == [expected.get(name, -1) for name in queries]
    assert (len(vocabulary), vocabulary.names.tolist()) == (n_names, names)


def test_prefixes_and_zero_bytes_are_other_names():
    vocabulary = Vocabulary(Strings.from_iterable([b"a", b"", b"a\0", b"ab"]))
    queries = Strings.from_iterable([b"ab", b"a\0", b"\0", b"", b"abc", b"A"])
    assert vocabulary.lookup_codes(queries).tolist() == [3, 2, -1, 1, -1, -1]


def test_read_only_dictionaries_need_no_other_kernel():
    dictionary = Strings(np.array([0, 1, 2], np.int32), np.frombuffer(b"ba", np.uint8))
    assert Vocabulary(Strings.from_iterable([b"a"])).lookup_codes(dictionary).tolist() == [-1, 0]
    assert len(_probe.signatures) == 1


def test_equality_is_by_names_in_order():
    first, same, reordered = (
        Vocabulary(Strings.from_iterable(names)) for names in ([b"a", b"b"], [b"a", b"b"], [b"b", b"a"])
    )
    assert first == same
    assert first != reordered
