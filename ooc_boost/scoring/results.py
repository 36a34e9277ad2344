"""The result of an evaluation. The field names are the keys of `eval --json`."""

from dataclasses import dataclass, field

from ooc_boost.scoring.feature_shares import FeatureShares
from ooc_boost.scoring.segmentation import Scalar

# A weighted mean over rows: one value, or one for each class or quantile level.
type Mean = float | dict[str, float]


@dataclass(frozen=True)
class Scores:
    """The metrics of some rows. The means are computed only with a segment column or a baseline."""

    metrics: dict[str, float]
    rows: int
    actual: Mean | None = None  # of the label; for a classifier, the frequency of the class
    predicted: Mean | None = None  # of the prediction; for a classifier, of the probability
    baseline_metrics: dict[str, float] | None = None
    baseline_predicted: Mean | None = None


@dataclass(frozen=True, kw_only=True)
class Segment(Scores):
    """The scores of the rows that share a value, a calendar period or a range of the segment column."""

    name: str
    # None for missing values, [low, high] for a range, and [] for the remaining, rare texts.
    value: Scalar | list[Scalar]


@dataclass(frozen=True, kw_only=True)
class Evaluation(Scores):
    """The scores of all rows, those of each segment, and the shares of the features that the model uses."""

    by: str | None = None
    segments: list[Segment] = field(default_factory=list)
    features: list[FeatureShares] = field(default_factory=list, repr=False)  # the most changed first
