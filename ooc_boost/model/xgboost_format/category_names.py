"""Category names to and from XGBoost's `cats` section."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from ooc_boost.data.batch import Strings
from ooc_boost.kernels.jit import Array
from ooc_boost.model.ensemble import Ensemble
from ooc_boost.model.xgboost_format.document import Fields, require, to_integers

# XGBoost's codes for the types of integer categories. Text has no code there.
_INTEGER_TYPES: dict[int, type] = dict(
    enumerate((np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64), start=9)
)
_TEXT = 0
_INT64 = 15
_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,19}")
_INFERRED_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,17}")  # always fits int64
_SIGNED_ORDER = bytes(byte ^ 0x80 for byte in range(256))


@dataclass(frozen=True)
class CategoryNames:
    """The category names of one feature."""

    names: Strings
    type_code: int | None  # None if it is the type that saving infers from the names


def decode_category_names(fields: Fields) -> Fields | CategoryNames:
    """An object hook that packs one feature's names at once: as lists they take eight times the memory."""
    if fields.keys() == {"type", "values"}:
        type_code = fields["type"]
        require(type_code in _INTEGER_TYPES, "a feature's categories are neither text nor integers")
        integers = to_integers(fields["values"], _INTEGER_TYPES[type_code]).tolist()
        names = Strings.from_iterable(b"%d" % integer for integer in integers)
    elif fields.keys() in ({"offsets", "utf8_bytes"}, {"offsets", "values"}):  # "values" up to XGBoost 3.4
        offsets = to_integers(fields["offsets"] if len(fields["offsets"]) else [0])
        data = to_integers(fields.get("utf8_bytes", fields.get("values")), np.uint8)
        require(
            offsets[0] == 0 and offsets[-1] == len(data) and (offsets[:-1] <= offsets[1:]).all(),
            "a feature's category names overlap",
        )
        names = Strings(offsets, data)
        type_code = _TEXT
    else:
        return fields
    return CategoryNames(names, None if type_code == _infer_type_code(names) else type_code)


def _infer_type_code(names: Strings) -> int:
    are_integers = all(_INFERRED_INTEGER.fullmatch(names[code]) for code in range(len(names)))
    return _INT64 if len(names) and are_integers else _TEXT


def encode_category_names(ensemble: Ensemble, *, signed_text: bool) -> Fields:
    """Return the `cats` section. `signed_text` selects the encoding of XGBoost up to 3.4."""
    if not ensemble.vocabularies:
        return {"enc": [], "feature_segments": np.empty(0, np.int32), "sorted_idx": np.empty(0, np.int32)}
    encodings = []
    orders = []
    for feature_id in range(ensemble.n_features):
        vocabulary = ensemble.vocabularies.get(feature_id)
        names = vocabulary.names if vocabulary else Strings.from_iterable([])
        type_code = None if signed_text else ensemble.category_types.get(feature_id)
        encoded = None if type_code is None else _encode_integers(names, type_code)
        if encoded is None and type_code != _TEXT:
            encoded = _encode_integers(names, _infer_type_code(names))
        encoding, order = encoded or _encode_text(names, signed_text)
        encodings.append(encoding)
        orders.append(order.astype(np.int32))
    return {
        "enc": iter(encodings),
        "feature_segments": np.cumsum([0, *map(len, orders)], dtype=np.int32),
        "sorted_idx": np.concatenate(orders),
    }


def _encode_integers(names: Strings, type_code: int) -> tuple[dict[str, Any], Array] | None:
    """Return the encoding and XGBoost's search order, or None unless all `names` are of the integer type."""
    if type_code == _TEXT or not all(map(_INTEGER.fullmatch, items := names.tolist())):
        return None
    try:
        integers: Array = np.array(list(map(int, items)), _INTEGER_TYPES[type_code])
    except OverflowError:
        return None
    return {"type": type_code, "values": integers}, integers.argsort()


def _encode_text(names: Strings, signed: bool) -> tuple[dict[str, Any], Array]:
    """Return the encoding and XGBoost's search order."""
    keys = [name.translate(_SIGNED_ORDER) for name in names.tolist()] if signed else names.tolist()
    order = np.array(sorted(range(len(keys)), key=keys.__getitem__))
    offsets = names.offsets.astype(np.int32)
    data = names.data[: names.offsets[-1]]
    encoding = {"values": data.view(np.int8)} if signed else {"utf8_bytes": data}
    return {"offsets": offsets if keys else offsets[:0], **encoding}, order
