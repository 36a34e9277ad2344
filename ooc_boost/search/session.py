"""The steps of a study, once its store is open."""

from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ooc_boost.boosting.checkpoint import compute_fingerprint
from ooc_boost.boosting.diagnostics import describe_label_rounding
from ooc_boost.boosting.memory_plan import reserve_memory
from ooc_boost.boosting.session import retry_on_corrupt_page, validate_ranks_agree
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.summaries import report_spec
from ooc_boost.boosting.training_data import build_training_data
from ooc_boost.errors import InputError, StoreError
from ooc_boost.fileio.permissions import Permissions
from ooc_boost.ingestion.fingerprints import compute_digest
from ooc_boost.params import TrainParams
from ooc_boost.runtime.context import ExecutionContext
from ooc_boost.search.checkpoint import StudyCheckpoint
from ooc_boost.search.memory_plan import plan_study_memory
from ooc_boost.search.runner import TrialRunner
from ooc_boost.search.space import iter_extreme_values
from ooc_boost.search.study import GENERATION_SIZE, Study, StudyConfig
from ooc_boost.search.trial import Trial
from ooc_boost.search.trial_data import create_trial_data

# With pruning, the trials of a generation have at most the rounds of two, besides those of the best trial.
_PRUNED_MODEL_COUNT = 3


@dataclass(frozen=True)
class StudyUsage:
    concurrent_trial_count: int
    bytes_read: int  # of pages, on this rank


def validate_searchable(params: TrainParams) -> None:
    """Raise InputError unless trials with `params` can share their pages and passes."""
    if params.tree_method != "hist":
        raise InputError(
            f"tune needs --tree-method hist: its trials share binned pages, which {params.tree_method} does "
            f"not have. Tune with hist, and train with {params.tree_method} from the resulting config."
        )
    if params.resample_interval > 1 or params.full_rounds:
        raise InputError(
            "tune does not work with --resample-interval or --full-rounds, which schedule the passes of a "
            "single run. Leave them out, and add them when you train from the resulting config."
        )
    if params.rounds == 0:
        raise InputError("tune needs at least one round to score. Raise --rounds.")


def create_study_checkpoint(
    model_path: Path,
    spec: TrainingSpec,
    context: ExecutionContext,
    config: StudyConfig,
    permissions: Permissions,
) -> StudyCheckpoint | None:
    """Return None if a later study could not be identified as the same, as for the checkpoint of a run."""
    if not spec.is_identifiable:
        return None
    fingerprint = compute_digest(compute_fingerprint(spec), spec.params.rounds, _get_identity(config))
    return StudyCheckpoint(model_path, fingerprint, context, permissions)


def _get_identity(config: StudyConfig) -> str:
    return repr((config.space, config.trial_count, config.prunes))


@contextmanager
def run_study(
    spec: TrainingSpec, context: ExecutionContext, config: StudyConfig, checkpoint: StudyCheckpoint | None
) -> Iterator[tuple[Study, StudyUsage]]:
    """Yield the study after its trials. `checkpoint` is removed if it and the body finish, and else saved."""
    communicator = context.communicator
    validate_ranks_agree(spec, communicator, has_checkpoint=checkpoint is not None)
    communicator.validate_equal(_get_identity(config), "searches", "Give every rank the same command.")
    report_spec(spec, context)
    if warning := describe_label_rounding(spec.objective_config):
        context.reporter.warn(warning)
    study = Study(spec, context, config, checkpoint)
    if checkpoint is not None and study.trials:
        context.reporter.log_info(
            f"Resuming after {_count_ended(study.trials)} trials, from the checkpoint {checkpoint.path}."
        )

    def save_progress() -> None:
        if checkpoint is not None and study.round_count:
            study.save_checkpoint()
            context.reporter.log_info(
                f"The study is kept in {checkpoint.path}. The same command resumes from there."
            )

    try:
        usage = retry_on_corrupt_page(
            lambda rebuild: _run_trials(study, context, rebuild=rebuild), lambda: study.round_count, context
        )
        context.budget.release()
        yield study, usage
    except BaseException:
        with suppress(StoreError):
            save_progress()
        raise
    if study.is_stopped and _count_ended(study.trials) < config.trial_count:
        save_progress()
    elif checkpoint is not None:
        checkpoint.remove()


def _count_ended(trials: Collection[Trial]) -> int:
    return sum(trial.state != "running" for trial in trials)


def _run_trials(study: Study, context: ExecutionContext, *, rebuild: bool) -> StudyUsage:
    """Open the pages, plan the memory and run the remaining trials."""
    spec, config = study.spec, study.config
    extreme_specs = [spec.with_params(**values) for values in iter_extreme_values(config.space)]
    generation_size = min(GENERATION_SIZE, config.trial_count)
    model_count = min(_PRUNED_MODEL_COUNT if config.prunes else GENERATION_SIZE + 1, config.trial_count)
    reserved_context = reserve_memory(spec, context, study.tree_bytes)
    with build_training_data(spec, reserved_context, rebuild=rebuild) as data:
        extreme_trials = [create_trial_data(data, extreme_spec) for extreme_spec in extreme_specs]
        plan = plan_study_memory(extreme_trials, generation_size, model_count)
        del extreme_trials
        with (
            closing(TrialRunner(data, plan, study.tree_bytes)) as runner,
            context.reporter.track_progress(
                "Tuning", config.trial_count, "trial", _count_ended(study.trials)
            ) as advance,
        ):
            sharing = (
                f"up to {plan.concurrent_trial_count} in each pass" if runner.shares_passes else "in memory"
            )
            context.reporter.log_info(
                f"Searching {', '.join(config.space)} with {config.trial_count} trials of up to "
                f"{spec.params.rounds} rounds, {sharing}."
            )

            def report_progress(best: Trial | None) -> None:
                status = f"best {spec.metrics[-1].name} {best.score:.6g}" if best else ""
                advance(_count_ended(study.trials), status)

            study.run(runner, report_progress)
            return StudyUsage(plan.concurrent_trial_count, runner.bytes_read)
