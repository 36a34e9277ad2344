"""Keys of other libraries that are not settings: which are accepted, which warn, and which are errors."""

from collections.abc import Callable, Iterable
from typing import Any

from ooc_boost.errors import suggest_name
from ooc_boost.params.values import Parser, choice, integer, number

# Validates a value, and returns a warning or None. Raises ValueError if the value is not supported.
type _Check = Callable[[Any], str | None]

_MIN_TYPO_SIMILARITY = 0.8  # Below it, unrelated names match, such as max_features and max_leaves.
_DART_REASON = (
    "dart drops earlier trees in each round, and recomputing the margins for that takes "
    "another pass over the data. Use gbtree, with subsample or a lower eta."
)
_GBLINEAR_REASON = "gblinear fits a linear model, and only trees are trained here. Use gbtree."


def _parse_flag(value: Any) -> bool:
    """XGBoost also takes a boolean as text."""
    if (text := str(value).lower()) not in ("true", "false", "1", "0"):
        raise ValueError("it must be true or false.")
    return text in ("true", "1")


def _accept(parse: Parser) -> _Check:
    def check(value: Any) -> None:
        parse(value)

    return check


def _require(parse: Parser, expected: Any, reason: str) -> _Check:
    def check(value: Any) -> None:
        if parse(value) != expected:
            raise ValueError(reason)

    return check


def _warn(message: str) -> _Check:
    return lambda _: message


def _check_booster(value: Any) -> None:
    name = choice("gbtree", "dart", "gblinear")(value)
    if name != "gbtree":
        raise ValueError(_DART_REASON if name == "dart" else _GBLINEAR_REASON)


def _check_device(value: Any) -> str | None:
    kind = choice("cpu", "cuda", "gpu", "sycl")(str(value).partition(":")[0])
    return None if kind == "cpu" else "there is no GPU support, so this runs on the CPU."


def _reject_updater(value: Any) -> None:
    raise ValueError("updaters cannot be chosen. Set tree_method to hist, approx or exact.")


_IGNORED_BY_XGBOOST = (
    "silent",
    "verbose",
    "use_label_encoder",
    "predictor",
    "gpu_id",
    "n_gpus",
    "single_precision_histogram",
    "deterministic_histogram",
    "enable_experimental_json_serialization",
)
_CHECKS: dict[str, _Check] = {
    # No value of these changes the model.
    "verbosity": _accept(integer(0, 3)),
    "device": _check_device,
    **dict.fromkeys(
        (
            "enable_categorical",
            "validate_parameters",
            "seed_per_iteration",
            "fail_on_invalid_gpu_id",
            "use_rmm",
            "use_cuda_async_pool",
            "debug_synchronize",
            "extmem_single_page",
            "refresh_leaf",
        ),
        _accept(_parse_flag),
    ),
    "max_cached_hist_node": _accept(number(0)),
    "sparse_threshold": _accept(number(0, 1)),
    # One value of each of these is what training does here.
    "booster": _check_booster,
    "updater": _reject_updater,
    "process_type": _require(str, "default", "existing trees cannot be updated, only continued."),
    "multi_strategy": _require(str, "one_output_per_tree", "a tree has one output here."),
    "num_target": _require(integer(1), 1, "a model has one target. Train one model for each."),
    "boost_from_average": _require(_parse_flag, True, "set base_score to start from a fixed value."),
    "disable_default_eval_metric": _accept(_parse_flag),
    "rate_drop": _require(number(0, 1), 0, _DART_REASON),
    "one_drop": _require(_parse_flag, False, _DART_REASON),
    "lambdarank_pair_method": _require(str, "topk", "pairs are formed from the top ranks, as by topk."),
    "lambdarank_unbiased": _require(_parse_flag, False, "position bias is not estimated."),
    "ndcg_exp_gain": _require(_parse_flag, True, "the gain of a label is always 2^label - 1."),
    **dict.fromkeys(
        ("lambdarank_normalization", "lambdarank_score_normalization"),
        _require(_parse_flag, True, "ranking gradients are always normalized."),
    ),
    # These have no effect in XGBoost either.
    **dict.fromkeys(_IGNORED_BY_XGBOOST, _warn("it is ignored, as in XGBoost 3.5.")),
    **dict.fromkeys(
        ("sample_type", "normalize_type", "skip_drop"), _warn("it is ignored, since it applies to dart only.")
    ),
    **dict.fromkeys(
        ("feature_selector", "top_k"), _warn("it is ignored, since it applies to gblinear only.")
    ),
    "lambdarank_bias_norm": _warn("it is ignored, since it applies to lambdarank_unbiased only."),
}
XGBOOST_KEYS = frozenset(_CHECKS)

_MIN_ROWS_HINT = "min_child_weight, which bounds the hessian sum instead of the row count"
_EQUIVALENTS_BY_LIBRARY = {
    "LightGBM": {
        ("num_leaves", "num_leaf", "max_leaf"): "max_leaves, with grow_policy=lossguide and max_depth=0",
        ("num_iterations", "num_iteration", "num_trees", "num_tree", "num_rounds", "n_iter"): "rounds",
        ("shrinkage_rate",): "eta",
        ("min_data_in_leaf", "min_child_samples", "min_data", "min_data_per_leaf"): _MIN_ROWS_HINT,
        ("min_sum_hessian_in_leaf", "min_sum_hessian", "min_hessian"): "min_child_weight",
        ("bagging_fraction", "sub_row", "bagging"): "subsample",
        ("bagging_freq", "subsample_freq"): "subsample, which applies to every round",
        ("feature_fraction", "sub_feature"): "colsample_bytree",
        ("feature_fraction_bynode", "sub_feature_bynode"): "colsample_bynode",
        ("lambda_l1", "l1_regularization"): "reg_alpha",
        ("lambda_l2", "l2_regularization"): "reg_lambda",
        ("min_gain_to_split", "min_split_gain"): "gamma",
        ("max_tree_output", "max_leaf_output"): "max_delta_step",
        ("metric", "metrics"): "eval_metric",
        ("application",): "objective",
        ("num_classes",): "num_class",
        ("num_threads", "num_thread"): "threads",
        ("early_stopping_round", "early_stopping", "n_iter_no_change"): "early_stopping_rounds",
        ("categorical_feature", "cat_feature", "categorical_column"): "categorical",
        ("is_unbalance", "unbalance"): "scale_pos_weight, set to the ratio of negative to positive rows",
        ("class_weight",): "weight, with a value for each row",
        ("boosting", "boosting_type"): "tree_method or sampling_method; the booster is always gbtree",
        ("data_sample_strategy", "top_rate", "other_rate"): "sampling_method=gradient_based, with subsample",
        ("bagging_seed", "feature_fraction_seed", "data_random_seed", "random_seed"): "seed",
        ("monotone_constraint", "monotonic_cst"): "monotone_constraints",
        ("lambdarank_truncation_level",): "lambdarank_num_pair_per_sample",
        ("zero_as_missing",): "missing=0",
        ("histogram_pool_size",): "memory",
        ("label_column",): "label",
        ("weight_column",): "weight",
        ("group_column", "query_column"): "group",
        ("ignore_column",): "ignore",
    },
    "scikit-learn": {
        ("max_iter",): "rounds",
        ("max_leaf_nodes",): "max_leaves, with grow_policy=lossguide",
        ("min_samples_leaf", "min_samples_split"): _MIN_ROWS_HINT,
        ("max_features",): "colsample_bynode",
        ("validation_fraction",): "valid_fraction",
        ("loss",): "objective",
    },
}
_EQUIVALENTS = {
    key: f" That is {library}'s name. Use {equivalent}."
    for library, equivalents in _EQUIVALENTS_BY_LIBRARY.items()
    for keys, equivalent in equivalents.items()
    for key in keys
}


def check_xgboost_key(key: str, value: Any) -> str | None:
    """Return the warning, if any, for one of XGBOOST_KEYS. Raises ValueError if `value` is not supported."""
    reason = _CHECKS[key](value)
    return reason and f"{key} is {value!r}: {reason}"


def suggest_key(key: str, known_keys: Iterable[str]) -> str:
    """Return a sentence with the equivalent of the unknown `key` or flag, or with its spelling, or ""."""
    equivalent = _EQUIVALENTS.get(key.removeprefix("--").replace("-", "_"))
    prefix = "--" if key.startswith("--") else ""
    # The prefix of flags is left out of the comparison, since it would make any two more similar.
    names = [name.removeprefix(prefix) for name in known_keys if name.startswith(prefix)]
    suggestion = suggest_name(key.removeprefix(prefix).lower(), names, _MIN_TYPO_SIMILARITY)
    return equivalent or suggestion.replace("mean '", f"mean '{prefix}")
