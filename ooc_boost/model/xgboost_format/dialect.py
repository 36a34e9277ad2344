"""The names and conventions of XGBoost's model format that saving and loading share."""

# The keys that ooc_boost adds to the file's `attributes`. Each holds JSON text.
DESCRIPTION = "ooc_boost"
EXACT_THRESHOLDS = "ooc_boost_thresholds"
FEATURE_IDS = "ooc_boost_feature_ids"
FORMAT_VERSION = 1

# XGBoost allocates by the largest feature id, and holds category codes in float32.
FEATURE_ID_LIMIT = 2**24
CATEGORY_CODE_LIMIT = 2**24
# The parent of the root, and the feature of a pruned node.
INVALID_INDEX = 2**31 - 1

_SCALE_POS_WEIGHT_PARAMETER = ("reg_loss_param", "scale_pos_weight")
_PAIR_COUNT_PARAMETER = ("lambdarank_param", "lambdarank_num_pair_per_sample")
# For each objective with a parameter: the section that holds it, and its name.
OBJECTIVE_PARAMETER = {
    "reg:squarederror": _SCALE_POS_WEIGHT_PARAMETER,
    "reg:logistic": _SCALE_POS_WEIGHT_PARAMETER,
    "reg:gamma": _SCALE_POS_WEIGHT_PARAMETER,
    "binary:logistic": _SCALE_POS_WEIGHT_PARAMETER,
    "reg:quantileerror": ("quantile_loss_param", "quantile_alpha"),
    "reg:pseudohubererror": ("pseudo_huber_param", "huber_slope"),
    "reg:tweedie": ("tweedie_regression_param", "tweedie_variance_power"),
    "count:poisson": ("poisson_regression_param", "max_delta_step"),
    "rank:ndcg": _PAIR_COUNT_PARAMETER,
    "rank:pairwise": _PAIR_COUNT_PARAMETER,
    "rank:map": _PAIR_COUNT_PARAMETER,
}
POISSON_MAX_DELTA_STEP = 0.7
# Settings in "lambdarank_param" that training here does not offer, with the values that it corresponds to.
PAIR_METHOD = "lambdarank_pair_method"
EXPONENTIAL_GAIN = "ndcg_exp_gain"
RANKING_DEFAULTS = {PAIR_METHOD: "topk", EXPONENTIAL_GAIN: "1"}
