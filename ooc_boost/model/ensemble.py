"""A trained model: its trees, and the metadata for reading new data and labelling predictions."""

from dataclasses import dataclass, field, replace
from typing import Any

from ooc_boost.data.schema import Schema
from ooc_boost.data.vocabulary import Vocabulary
from ooc_boost.model.training_record import TrainingRecord
from ooc_boost.model.tree import Tree

Label = str | float | bool


@dataclass
class Ensemble:
    schema: Schema
    objective: str
    objective_params: dict[str, float | tuple[float, ...]]  # by their names in TrainParams
    base_score: tuple[float, ...]  # a float32 value per output: a response, or for multiclass a margin
    n_features: int  # the number of columns, or the largest feature id in training + 1
    classes: tuple[Label, ...] | None = None  # the user's labels, by class index
    vocabularies: dict[int, Vocabulary] = field(default_factory=dict)  # by feature id
    trees: list[Tree] = field(default_factory=list)
    history: dict[str, list[float]] = field(default_factory=dict)  # learning curves, such as "valid-auc"
    n_dropped_rounds: int = 0  # by early stopping; `history` includes these rounds
    initial_scores: dict[str, float] = field(default_factory=dict)  # of the model that training continued
    selected_features: tuple[int, ...] | None = None  # ids, if training was limited to a subset of features
    # From XGBoost's files, by feature id: its code for a category type that the names do not imply.
    category_types: dict[int, int] = field(default_factory=dict)
    # From XGBoost's files: the entries of "lambdarank_param" that training here does not offer.
    ranking_settings: dict[str, str] = field(default_factory=dict)
    num_parallel_tree: int = 1  # Each output has this many consecutive trees in a round.
    # The settings of the last training run, as arguments of `train`. Empty if they were not recorded.
    params: dict[str, Any] = field(default_factory=dict)
    training: TrainingRecord | None = None

    def __post_init__(self) -> None:
        # `rounds` follows the trees, so it stays valid after early stopping, a slice, or a resume with more
        # rounds. With `full_rounds`, the requested count decides which rounds are sampled, so it is kept.
        if self.training is not None and self.params and not self.params.get("full_rounds"):
            self.params = self.params | {"rounds": max(0, self.n_rounds - self.training.initial_rounds)}

    @property
    def n_outputs(self) -> int:
        return len(self.base_score)

    @property
    def trees_per_round(self) -> int:
        return self.n_outputs * self.num_parallel_tree

    @property
    def n_rounds(self) -> int:
        return len(self.trees) // self.trees_per_round

    def select_rounds(self, rounds: range) -> Ensemble:
        """Return the model of the base score and the trees of `rounds`.

        The learning curves are kept only if `rounds` starts at 0 and skips none. The parameters are kept only
        if a shorter run gives the same trees.
        """
        size = self.trees_per_round
        trees = [tree for index in rounds for tree in self.trees[index * size : (index + 1) * size]]
        if rounds != range(len(rounds)):
            return replace(self, trees=trees, history={}, initial_scores={}, n_dropped_rounds=0, params={})
        dropped_count = self.n_dropped_rounds + self.n_rounds - len(rounds) if self.history else 0
        # The initial scores apply to one round count only, which is just before the curves start.
        is_before_curves = any(len(curve) < dropped_count for curve in self.history.values())
        initial_scores = {} if is_before_curves else self.initial_scores
        min_round_count = self.training.initial_rounds if self.training else 0
        is_reproducible = len(rounds) >= (
            self.n_rounds if self.params.get("full_rounds") else min_round_count
        )
        return replace(
            self,
            trees=trees,
            n_dropped_rounds=dropped_count,
            initial_scores=initial_scores,
            params=self.params if is_reproducible else {},
        )


def format_label(label: Label) -> str:
    """Format `label` as in data files: 1.0 is "1", and True is "true"."""
    if isinstance(label, bool):
        return str(label).lower()
    return label if isinstance(label, str) else repr(float(label)).removesuffix(".0")
