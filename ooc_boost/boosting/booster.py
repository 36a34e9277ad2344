"""One boosting round: growing its trees, and scoring the models."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from ooc_boost.boosting import initialization
from ooc_boost.boosting.diagnostics import describe_small_slope, describe_small_weights
from ooc_boost.boosting.folds import create_fold_mask
from ooc_boost.boosting.memory_plan import MemoryPlan, estimate_tree_bytes, get_growing_node_limit
from ooc_boost.boosting.resampling import Resampling, count_recent_rounds
from ooc_boost.boosting.training_data import TrainingData
from ooc_boost.boosting.validation import ValidationSet, open_validation_set
from ooc_boost.errors import MemoryLimitError
from ooc_boost.gradients.updater import TrainingRows
from ooc_boost.metrics import evaluate_metrics
from ooc_boost.model import Ensemble, Predictor, Tree
from ooc_boost.model.sizes import TreeCounts
from ooc_boost.runtime.memory import format_size
from ooc_boost.runtime.scan import Scan
from ooc_boost.trees.grower import Grower
from ooc_boost.trees.hist.resampled_builder import ResampledHistBuilder


class Booster:
    """Grows and scores one round at a time. The caller keeps the trees."""

    def __init__(
        self,
        data: TrainingData,
        plan: MemoryPlan,
        rows: TrainingRows,
        validation_sets: Sequence[ValidationSet],
        initial_models: list[Ensemble],
    ) -> None:
        """The margins of `rows` and `validation_sets` must be the predictions of `initial_models`."""
        self.builder = data.builder
        self.plan = plan
        self.rows = rows  # those that the trees grow on
        self._all_rows = rows
        self.initial_models = initial_models
        self._spec = spec = data.spec
        self._reporter = data.context.reporter
        self._vocabularies = data.model_template.vocabularies
        self.validation_sets = validation_sets
        self._grown_tree_bytes = 0
        self._mean_weight = initialization.compute_mean_weight(rows, spec)
        split_params = spec.objective_config.create_split_params(spec.store.schema, self._mean_weight)
        with ExitStack() as stack:
            self._resampling = None
            if isinstance(data.builder, ResampledHistBuilder):
                self._resampling = Resampling(spec, data.builder, rows, plan.grants, initial_models)
                stack.callback(self._resampling.close)
                self.rows = self._resampling.sample_rows
            finder = stack.enter_context(closing(data.builder.create_split_finder(self.rows, plan.grants)))
            self.grower = Grower(
                finder,
                self.rows,
                spec.params,
                split_params,
                data.feature_selector,
                initial_round_count=spec.initial_round_count,
                max_node_count=get_growing_node_limit(spec, plan),
            )
            self._stack = stack.pop_all()

    @property
    def scratch_bytes(self) -> int:
        """The bytes of spilled state that have been read and written."""
        return sum(rows.state.bytes_moved for rows in {self._all_rows, self.rows})

    def grow_round(self, round_index: int) -> list[list[Tree]]:
        """Return each model's new trees, ordered by output."""
        granted_bytes = self.plan.grants["trees"]
        resampling = self._resampling
        if self._grown_tree_bytes + (resampling.tree_bytes if resampling else 0) > granted_bytes:
            raise MemoryLimitError(
                f"The trees exceed the {format_size(granted_bytes)} that the memory limit "
                "allows them. Run the same command with a higher --memory, and it resumes from here."
            )
        trees = resampling.grow(self.grower, round_index) if resampling else self.grower.grow(round_index)
        if not self._grown_tree_bytes:
            self._diagnose_first_round(trees)
        self._grown_tree_bytes += estimate_tree_bytes(TreeCounts.from_trees(trees))
        tree_count = len(trees) // self._spec.model_count
        return [trees[start : start + tree_count] for start in range(0, len(trees), tree_count)]

    def _diagnose_first_round(self, trees: Sequence[Tree]) -> None:
        config = self._spec.objective_config
        warning = describe_small_slope(config, trees, self._mean_weight * self._spec.row_count)
        if warning := warning or describe_small_weights(config, trees, self._mean_weight):
            self._reporter.warn(warning)

    def update_scored_margins(self, trees_by_model: Sequence[Sequence[Tree]]) -> None:
        """Add the last result of `grow_round` to the margins of the holdout rows and validation sets."""
        if self._spec.holdout_folds and self._resampling is None:
            self.grower.finder.flush_pending_partitions()
            self.rows.update_margins()
        if self.validation_sets:
            predictor = Predictor(trees_by_model[0], self._vocabularies)
            for validation_set in self.validation_sets:
                validation_set.add_trees(predictor)

    def compute_scores(self) -> list[dict[str, float]]:
        """Return each model's metrics at the current margins, by names such as "valid-auc"."""
        spec = self._spec
        scans_by_model: list[dict[str, Scan]] = [{} for _ in range(spec.model_count)]
        rows = self._resampling.scored_rows if self._resampling else self.rows
        for model_index, fold in enumerate(spec.holdout_folds):
            scan = initialization.create_scan(rows, model_index, create_fold_mask(fold))
            scans_by_model[model_index]["holdout"] = scan
        for validation_set in self.validation_sets:
            scans_by_model[0][validation_set.name] = validation_set.create_scan()
        transform = self.rows.model_specs[0].objective.transform
        return [
            {
                f"{set_name}-{metric_name}": value
                for set_name, scan in scans.items()
                for metric_name, value in evaluate_metrics(
                    spec.metrics, scan, transform, spec.scratch
                ).items()
            }
            for scans in scans_by_model
        ]

    def finish_round(self) -> None:
        """Wait for the work that overlaps the last `grow_round` and its scoring."""
        if self._resampling is not None:
            self._resampling.finish_round()

    def close(self) -> None:
        self._stack.close()


@contextmanager
def init_booster(data: TrainingData, plan: MemoryPlan, models: Sequence[Ensemble]) -> Iterator[Booster]:
    """Allocate the memory of `plan`, and compute the margins of `models`. Without `models`, create them."""
    with ExitStack() as stack:
        rows = stack.enter_context(initialization.open_training_rows(data, plan))
        initial_models = initialization.init_models(data, rows, models)
        base_margins = initialization.init_margins(data.spec, rows, initial_models)
        validation_sets = [
            stack.enter_context(open_validation_set(pages, plan, data.spec.scratch, base_margins))
            for pages in data.validation_pages
        ]
        recent_count = count_recent_rounds(data.spec, initial_models[0]) * data.spec.objective.n_outputs
        initialization.replay_models(
            initial_models, data.spec.store, plan, rows, validation_sets, recent_count
        )
        data.context.budget.release()
        yield stack.enter_context(closing(Booster(data, plan, rows, validation_sets, initial_models)))
