"""The steps of a training run, once its store is open."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ooc_boost.boosting.booster import init_booster
from ooc_boost.boosting.checkpoint import compute_fingerprint
from ooc_boost.boosting.diagnostics import describe_label_rounding
from ooc_boost.boosting.forecast.advisor import RunAdvisor
from ooc_boost.boosting.memory_plan import plan_memory, reserve_memory
from ooc_boost.boosting.shared_checkpoint import SharedCheckpoint
from ooc_boost.boosting.spec import TrainingSpec
from ooc_boost.boosting.summaries import report_result, report_spec
from ooc_boost.boosting.trainer import Callback, Trainer, TrainingResult
from ooc_boost.boosting.training_data import build_training_data
from ooc_boost.pipeline.page_file import CorruptPageError
from ooc_boost.runtime.communicator import Communicator, RestartError
from ooc_boost.runtime.context import ExecutionContext


def run_training[Output](
    spec: TrainingSpec,
    context: ExecutionContext,
    callbacks: Sequence[Callback],
    checkpoint: SharedCheckpoint | None,
    save: Callable[[TrainingResult], Output],
) -> Output:
    """Train the models of `spec`, and return what `save` makes of them. A failure writes `checkpoint`."""
    validate_ranks_agree(spec, context.communicator, has_checkpoint=checkpoint is not None)
    report_spec(spec, context)
    trainer = Trainer.resume(spec, context, callbacks, checkpoint)
    if warning := describe_label_rounding(spec.objective_config):
        context.reporter.warn(warning)

    advisor = RunAdvisor(context)

    def train_phase(rebuild: bool) -> bool:
        phase_spec = trainer.next_spec
        reserved_context = reserve_memory(phase_spec, context, trainer.grown_tree_bytes)
        with build_training_data(phase_spec, reserved_context, rebuild=rebuild) as data:
            advisor.report_forecast(data, spec.final_round_count - trainer.round_count)
            with init_booster(data, plan_memory(data), trainer.models) as booster:
                return trainer.boost(booster)

    with trainer.save_checkpoint_on_failure():
        while retry_on_corrupt_page(train_phase, lambda: trainer.round_count, context):
            context.budget.release()
        result = advisor.add_advice(trainer.finish())
        output = save(result)
    if checkpoint is not None:
        checkpoint.remove()
    report_result(spec, context, result)
    return output


def retry_on_corrupt_page[Result](
    train: Callable[[bool], Result], get_round_count: Callable[[], int], context: ExecutionContext
) -> Result:
    """Call `train(rebuild)` until it returns, or fails again before another round has finished."""
    rebuild_round = None
    while True:
        try:
            return train(rebuild_round is not None)
        except (CorruptPageError, RestartError) as error:
            if rebuild_round == get_round_count():
                raise
            context.reporter.warn(f"{error} Deriving the pages again.")
            context.communicator.request_restart()
            rebuild_round = get_round_count()


def validate_ranks_agree(spec: TrainingSpec, communicator: Communicator, *, has_checkpoint: bool) -> None:
    """Raise InputError unless all ranks have the same `spec`, and all or none have a checkpoint."""
    if communicator.size == 1:
        return
    # Copies of validation files on different machines have different modification times.
    fingerprint = compute_fingerprint(replace(spec, validation_sources={}))
    validation_sizes = [(name, source.total_bytes) for name, source in spec.validation_sources.items()]
    communicator.validate_equal(
        repr((fingerprint, spec.params.rounds, validation_sizes, has_checkpoint)),
        "parameters, validation data or models to continue",
        "Give every rank the same command and files.",
    )
