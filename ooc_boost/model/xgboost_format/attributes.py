"""Model files with the user's attributes, and with the rounds after `best_iteration`."""

from collections.abc import Mapping
from typing import BinaryIO

from ooc_boost.model.ensemble import Ensemble
from ooc_boost.model.xgboost_format import dialect
from ooc_boost.model.xgboost_format.category_names import decode_category_names
from ooc_boost.model.xgboost_format.header import parse_header
from ooc_boost.model.xgboost_format.json_format import write_json
from ooc_boost.model.xgboost_format.loading import ModelFile
from ooc_boost.model.xgboost_format.saving import build_document
from ooc_boost.model.xgboost_format.ubjson_format import write_ubjson


class CompleteModelFile(ModelFile):
    """Reads all rounds, whatever `best_iteration` says. `attributes` omits those of ooc_boost."""

    def __init__(self, file: BinaryIO, origin: str) -> None:
        super().__init__(file, origin)
        document = self._reader.read_header(decode_category_names)
        attributes = document["learner"].get("attributes", {})
        self.attributes: dict[str, str] = {
            key: value for key, value in attributes.items() if not is_reserved_attribute(key)
        }
        if attributes.pop("best_iteration", None) is not None:
            self.header = parse_header(document, self.counts.trees)


def is_reserved_attribute(key: str) -> bool:
    return key.startswith(dialect.DESCRIPTION)


def write_model_with_attributes(
    ensemble: Ensemble, attributes: Mapping[str, str], file: BinaryIO, *, as_json: bool
) -> None:
    """Write `ensemble` and `attributes` to `file`, as JSON or else UBJSON."""
    document = build_document(ensemble)
    document["learner"]["attributes"].update(attributes)
    (write_json if as_json else write_ubjson)(document, file.write)
