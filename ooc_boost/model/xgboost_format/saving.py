"""Writing a model in XGBoost's format, one tree at a time."""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import xxhash

from ooc_boost.data.batch import FLOAT32_EXACT_LIMIT
from ooc_boost.fileio.atomic_write import open_output
from ooc_boost.fileio.locations import Location, parse_location
from ooc_boost.fileio.permissions import UNRESTRICTED, Permissions
from ooc_boost.kernels.jit import Array
from ooc_boost.model.ensemble import Ensemble
from ooc_boost.model.thresholds import is_changed_by_float32, narrow_thresholds
from ooc_boost.model.tree import Tree, find_used_feature_ids
from ooc_boost.model.xgboost_format import dialect
from ooc_boost.model.xgboost_format.category_names import encode_category_names
from ooc_boost.model.xgboost_format.document import Fields
from ooc_boost.model.xgboost_format.json_format import encode_json, write_json
from ooc_boost.model.xgboost_format.record_fields import encode_record
from ooc_boost.model.xgboost_format.ubjson_format import write_ubjson
from ooc_boost.params import TrainParams
from ooc_boost.params.objective_tasks import get_task

# The first bytes of a model that ooc_boost wrote, as JSON and as UBJSON.
MODEL_FILE_PREFIXES = (
    b'{"learner":{"attributes":{"ooc_boost":',
    b"".join(b"{L%b%b" % (len(key).to_bytes(8), key) for key in (b"learner", b"attributes", b"ooc_boost")),
)
_INVALID_NAME_CHARACTERS = re.compile(r"[\[\]<\x00-\x1f\ud800-\udfff]")


def save_model(ensemble: Ensemble, path: str | Location, permissions: Permissions = UNRESTRICTED) -> None:
    """Write UBJSON if `path` ends in .ubj, and otherwise JSON."""
    path = parse_location(path)
    write_document = write_ubjson if path.suffix.lower() == ".ubj" else write_json
    with open_output(path, permissions=permissions) as file:
        write_document(build_document(ensemble), file.write)


def find_float64_features(ensemble: Ensemble) -> list[str]:
    """Return the names of the features with a threshold that XGBoost reads as another value."""
    ids: set[int] = set()
    for tree in ensemble.trees:
        if np.abs(tree.threshold).max() >= FLOAT32_EXACT_LIMIT:
            ids.update(tree.feature_id[is_changed_by_float32(tree.threshold)].tolist())
    return list(map(ensemble.schema.get_feature_name, sorted(ids)))


def serialize_model(ensemble: Ensemble) -> bytes:
    file = io.BytesIO()
    write_model(ensemble, file)
    return file.getvalue()


def write_model(ensemble: Ensemble, file: BinaryIO) -> None:
    """Write `ensemble` to `file` as JSON."""
    write_json(build_document(ensemble), file.write)


def compute_model_digest(ensemble: Ensemble) -> str:
    """Hash the model as XGBoost 3.2's JSON. Checkpoint fingerprints hold this, so it must not change."""
    # Importing XGBoost's file sets `text_version`, which version 1 did not have.
    ensemble = replace(ensemble, schema=replace(ensemble.schema, text_version=1), num_parallel_tree=1)
    ensemble = replace(ensemble, params={}, training=None)
    digest = xxhash.xxh3_128()
    write_json(build_document(ensemble, xgboost_version=(3, 2, 0)), digest.update)
    return digest.hexdigest()


def build_document(ensemble: Ensemble, xgboost_version: tuple[int, ...] = (3, 5, 0)) -> Fields:
    """Return the file's content, with the trees as an iterator. Arrays have the types that UBJSON needs."""
    trees = ensemble.trees
    n_outputs = ensemble.n_outputs
    is_multiclass = get_task(ensemble.objective) == "multiclass"
    original_ids = find_used_feature_ids(trees) if ensemble.n_features > dialect.FEATURE_ID_LIMIT else None
    n_features = max(1, ensemble.n_features if original_ids is None else len(original_ids))
    booster = {
        "cats": encode_category_names(ensemble, signed_text=xgboost_version < (3, 5)),
        "gbtree_model_param": {
            "num_parallel_tree": str(ensemble.num_parallel_tree),
            "num_trees": str(len(trees)),
        },
        "iteration_indptr": [*range(0, len(trees), ensemble.trees_per_round), len(trees)],
        "tree_info": [int(tree.output) for tree in trees],
        "trees": (
            _encode_tree(tree, tree_index, n_features, original_ids) for tree_index, tree in enumerate(trees)
        ),
    }
    learner = {
        "attributes": _encode_attributes(ensemble, original_ids),
        **_encode_feature_info(ensemble),
        "learner_model_param": {
            "base_score": encode_json(_to_floats(ensemble.base_score)).decode(),
            "boost_from_average": "0",
            "num_class": str(n_outputs if is_multiclass else 0),
            "num_feature": str(n_features),
            "num_target": str(1 if is_multiclass else n_outputs),
        },
        "objective": _encode_objective(ensemble),
        "gradient_booster": {"name": "gbtree", "model": booster},
    }
    return {"learner": learner, "version": xgboost_version}


def _to_floats(values: Any) -> Array:
    return np.ascontiguousarray(values, np.float32)


def _encode_tree(tree: Tree, tree_index: int, n_features: int, original_ids: Array | None) -> dict[str, Any]:
    n_nodes = len(tree.left)
    splits = tree.splits
    parents = np.full(n_nodes, dialect.INVALID_INDEX, np.int32)
    parents[tree.left[splits]] = parents[tree.left[splits] + 1] = splits
    features = np.zeros(n_nodes, np.int32)
    ids = tree.feature_id[splits]
    features[splits] = ids if original_ids is None else original_ids.searchsorted(ids)
    default_left = tree.default_left.astype(np.uint8)
    pruned = np.flatnonzero(parents == dialect.INVALID_INDEX)[1:]
    parents[pruned] = 0
    features[pruned] = dialect.INVALID_INDEX
    default_left[pruned] = 1

    categorical = sorted(map(int, tree.categories))
    code_lists = [tree.categories[node] for node in categorical]
    sizes = np.array([len(codes) for codes in code_lists], np.int64)
    split_type = np.zeros(n_nodes, np.uint8)
    split_type[categorical] = 1
    return {
        "base_weights": _to_floats(tree.value),
        "categories": np.concatenate(code_lists, dtype=np.int32) if code_lists else np.empty(0, np.int32),
        "categories_nodes": np.array(categorical, np.int32),
        "categories_segments": sizes.cumsum() - sizes,
        "categories_sizes": sizes,
        "default_left": default_left,
        "id": tree_index,
        "left_children": np.ascontiguousarray(tree.left),
        "loss_changes": _to_floats(tree.gain),
        "parents": parents,
        "right_children": tree.left + (tree.left >= 0),
        "split_conditions": _to_floats(
            np.where(tree.left < 0, tree.value, narrow_thresholds(tree.threshold))
        ),
        "split_indices": features,
        "split_type": split_type,
        "sum_hessian": _to_floats(tree.cover),
        "tree_param": {
            "num_deleted": str(len(pruned)),
            "num_feature": str(n_features),
            "num_nodes": str(n_nodes),
            "size_leaf_vector": "1",
        },
    }


def _encode_attributes(ensemble: Ensemble, original_ids: Array | None) -> dict[str, str]:
    description = {
        "format": dialect.FORMAT_VERSION,
        "schema": ensemble.schema.to_json(),
        "objective_params": ensemble.objective_params,
        "n_features": ensemble.n_features,
        "n_trees": len(ensemble.trees),
        "classes": ensemble.classes,
        "vocabularies": sorted(ensemble.vocabularies),
        "history": ensemble.history,
        "n_dropped_rounds": ensemble.n_dropped_rounds,
    }
    if ensemble.initial_scores:
        description["initial_scores"] = ensemble.initial_scores
    if ensemble.selected_features is not None:
        description["selected_features"] = ensemble.selected_features
    if ensemble.params:
        description["params"] = ensemble.params
    if ensemble.training is not None:
        description["training"] = encode_record(ensemble.training)
    attributes = {dialect.DESCRIPTION: json.dumps(description, default=np.generic.item)}
    if exact := ",".join(_iter_exact_thresholds(ensemble.trees)):
        attributes[dialect.EXACT_THRESHOLDS] = f"[{exact}]"
    if original_ids is not None:
        attributes[dialect.FEATURE_IDS] = encode_json(original_ids).decode()
    return attributes


def _iter_exact_thresholds(trees: list[Tree]) -> Iterator[str]:
    """Yield a JSON record for each tree whose thresholds cannot be recovered from its split conditions."""
    for tree_index, tree in enumerate(trees):
        read_back = np.where(tree.left < 0, 0.0, narrow_thresholds(tree.threshold).astype(np.float64))
        nodes = np.flatnonzero(read_back.view(np.uint64) != tree.threshold.view(np.uint64))
        if len(nodes):
            record = {
                "tree": tree_index,
                "nodes": nodes.tolist(),
                "thresholds": tree.threshold[nodes].tolist(),
            }
            yield json.dumps(record, separators=(",", ":"))


def _encode_objective(ensemble: Ensemble) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": ensemble.objective}
    if get_task(ensemble.objective) == "multiclass":
        fields["softmax_multiclass_param"] = {"num_class": str(ensemble.n_outputs)}
    if ensemble.objective in dialect.OBJECTIVE_PARAMETER:
        section, name = dialect.OBJECTIVE_PARAMETER[ensemble.objective]
        value = ensemble.objective_params.get(name, getattr(TrainParams, name))
        numbers = np.ravel(dialect.POISSON_MAX_DELTA_STEP if value is None else value).tolist()
        text = ",".join(f"{number:.9g}" for number in numbers)
        fields[section] = {name: f"[{text}]" if len(numbers) > 1 else text}
        fields[section] |= ensemble.ranking_settings
    return fields


def _encode_feature_info(ensemble: Ensemble) -> dict[str, list[str]]:
    """Return the feature names and types. Names that XGBoost rejects are replaced by unique valid ones."""
    columns = ensemble.schema.columns or ()
    categorical = {int(tree.feature_id[node]) for tree in ensemble.trees for node in tree.categories}
    categorical.update(ensemble.schema.categorical_ids)
    used_names = {column.name for column in columns}
    names = []
    for column in columns:
        name = _INVALID_NAME_CHARACTERS.sub("_", column.name)
        while name != column.name and name in used_names:
            name += "_"
        used_names.add(name)
        names.append(name)
    types = ["c" if feature in categorical else "float" for feature in range(len(columns))]
    return {"feature_names": names, "feature_types": types}
