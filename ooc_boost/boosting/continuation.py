"""Checks that a store has the features of the model that training continues."""

from itertools import zip_longest

from ooc_boost.data.schema import Schema
from ooc_boost.errors import InputError
from ooc_boost.model import Ensemble
from ooc_boost.store.reader import BlockSource


def validate_initial_model(model: Ensemble, store: BlockSource) -> None:
    """Raise InputError unless the trees of `model` can be applied to the rows of `store`."""
    _validate_columns(model, store)
    _validate_categories(model, store.schema)
    if model.schema.absent_is_zero != store.schema.absent_is_zero:
        raise InputError("The model to continue was trained with another --absent. Use the same.")
    if model.schema.offset is not None and store.schema.offset is None:
        role = "exposure" if model.schema.has_exposure else "offset"
        raise InputError(
            f"The model to continue needs the {role} {model.schema.offset!r}. Name it with --{role}."
        )
    if model.schema.missing_value not in (None, store.schema.missing_value):
        raise InputError(
            f"The model to continue was trained with --missing {model.schema.missing_value:g}. Use the same."
        )


def _validate_columns(model: Ensemble, store: BlockSource) -> None:
    """Trees refer to features by index, so the store's columns must start with the model's."""
    model_columns = model.schema.columns
    if model_columns is not None and store.schema.columns is None:
        raise InputError("The model to continue has named features, and this data has none. Pass a table.")
    for index, (expected, actual) in enumerate(zip_longest(model_columns or (), store.schema.columns or ())):
        if expected is not None and (actual is None or actual.name != expected.name):
            raise InputError(
                f"Feature {index + 1} of the model to continue is {expected.name!r}, but the data has "
                f"{repr(actual.name) if actual else 'none'} there. Give the model's columns first, in order."
            )
    if 0 < store.manifest.n_columns < model.n_features and model_columns is None:
        raise InputError(
            f"The model has {model.n_features} features, and the data only {store.manifest.n_columns}. "
            "Give every column at its index, filled with NaN if it has no values."
        )


def _validate_categories(model: Ensemble, schema: Schema) -> None:
    split_ids = {int(tree.feature_id[node]) for tree in model.trees for node in tree.categories}
    if unnamed_ids := split_ids - model.vocabularies.keys():
        raise InputError(
            "The model to continue has no category names for "
            f"{model.schema.get_feature_name(min(unnamed_ids))!r}. "
            "Continue it with XGBoost, or train it again on a data frame."
        )
    categorical_ids = {feature_id for feature_id in schema.categorical_ids if feature_id < model.n_features}
    if mismatched_ids := set(model.schema.categorical_ids) ^ categorical_ids:
        raise InputError(
            f"The feature {schema.get_feature_name(min(mismatched_ids))!r} holds categories in only "
            "one of the "
            "data and the model to continue. Check --categorical."
        )
