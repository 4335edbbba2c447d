"""The training loop. It knows steps and validation, and leaves all else to its callbacks."""

import gc
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from benday.base.errors import InputError, NonFiniteError
from benday.base.options import option
from benday.base.platforms import return_freed_memory
from benday.base.progress import activity
from benday.base.sizes import ceil_divide
from benday.data.collation.batching import naming_rows
from benday.data.collation.dataset import Dataset
from benday.ir.types import Array
from benday.loop.callbacks.callback import Callback, StepInfo
from benday.loop.run import Run
from benday.tasks.metrics.standard import Metrics
from benday.tasks.validation.scoring import corrected, validate
from benday.training.losses.built_in import ClassLoss

#: Shuffling and balancing this many rows leaves megabytes of freed memory behind.
MANY_ROWS = 100_000


def train(run: Run, callbacks: Sequence[Callback]) -> None:
    """Take steps from the run's position until it is complete, stops early, or is ended by a signal."""
    with activity("Checking the data"):
        _check_data(run)
    for callback in callbacks:
        callback.on_start(run)
    with ExitStack() as contexts:
        for callback in callbacks:
            contexts.enter_context(callback.around(run))
        run.is_complete = _take_steps(run, callbacks)
        for callback in callbacks:
            callback.on_training_end(run)
        for callback in callbacks:
            callback.on_finish(run)


def _take_steps(run: Run, callbacks: Sequence[Callback]) -> bool:
    """Take the run's remaining steps. Return false if a signal has ended the run before its end."""
    if run.position >= run.total_steps or (run.validates_start and not run.position) or _owes_validation(run):
        _check_weights(run, callbacks)
    if run.history.has_lost_patience:
        return True
    run.pace.start()
    for rows, own_rows, batch in _remaining_batches(run):
        _step(run, own_rows, batch)
        run.position += 1
        run.pace.count_step(rows)
        if run.scales_loss:
            _refuse_mostly_skipped(run)

        is_last = run.position == run.total_steps
        ends_epoch = is_last or run.position % run.steps_per_epoch == 0
        if is_checked := is_last or _is_check_due(run):
            _check_weights(run, callbacks)
        if is_last:
            _try_last_update(run, rows)
        epoch = ceil_divide(run.position, run.steps_per_epoch)
        for callback in callbacks:
            callback.on_step(run, StepInfo(epoch if ends_epoch else None, is_checked and bool(run.validation)))

        if is_last or (is_checked and run.history.has_lost_patience):
            break
        run.agree_on_stopping()
        if run.wants_early_stop:
            if not is_checked:
                _check_weights(run, callbacks)
            _try_last_update(run, rows)
            break
        if run.stopped_by:
            return False
    return True


def _is_check_due(run: Run) -> bool:
    ends_part = run.checks_until(run.position) > run.checks_until(run.position - 1)
    return ends_part or run.position % run.steps_per_epoch == 0


def _owes_validation(run: Run) -> bool:
    """Return whether the run goes on from a step in whose validation a reward function has failed."""
    is_unscored = bool(run.validation and run.position) and run.position not in run.history.metrics
    return run.task.samples_its_batches and is_unscored and _is_check_due(run)


def _step(run: Run, own_rows: Array, batch: dict[str, Array]) -> None:
    """Make one update, and record what it has found."""
    run.step_metrics = {}
    if run.task.samples_its_batches:
        key, run.is_sampling = (run.seed, run.position), True
        batch, run.step_metrics, run.sample = run.task.step_batch(run.evaluator, run.training, own_rows, key)
        run.is_sampling = False
    with naming_rows(run.training, own_rows):
        run.last_outputs = run.trainer.step(run.task.completed(batch))
    run.losses.append(float(run.last_outputs.pop("loss")))
    if run.evaluator.has_objective:
        asked = run.evaluator.settings.outputs
        metrics = run.last_outputs.keys() - ({asked} if isinstance(asked, str) else set(asked))
        run.step_metrics |= {name: float(run.last_outputs.pop(name)) for name in sorted(metrics)}


def _remaining_batches(run: Run) -> Iterator[tuple[Array, Array, dict[str, Array]]]:
    """Yield the row numbers of each batch from the run's position on, this rank's shard of them, and its arrays."""
    training, batching = run.training, run.batching
    while run.position < run.total_steps:
        epoch, done = divmod(run.position, run.steps_per_epoch)
        batches = training.batches(batching.size, np.random.default_rng([run.seed, epoch]), whole=batching.drops)
        batches = batches[done : done + run.total_steps - run.position]
        if len(training) >= MANY_ROWS:
            gc.collect()
            return_freed_memory()
        own, to_read = itertools.tee(run.ranks.shard(batching.filled(rows, training)) for rows in batches)
        arrays = training.in_epoch(run.seed, epoch).stream(to_read)
        for rows, own_rows in zip(batches, own, strict=True):
            with naming_rows(training, own_rows):
                batch = next(arrays)
            yield rows, own_rows, batch


def _check_weights(run: Run, callbacks: Sequence[Callback]) -> None:
    """Check that the weights are finite, and score them if there is a validation set."""
    dataset = run.validation
    with run.pace.validating(), ExitStack() as corrections:
        with activity("Checking the weights"):
            run.trainer.check_finite()
        if dataset and run.position and run.corrects_bias:
            corrections.enter_context(corrected(run.evaluator, dataset, run.task))
        if dataset:
            _validate(run, dataset)
        for callback in callbacks:
            callback.on_weights_checked(run)


def _validate(run: Run, dataset: Dataset) -> None:
    run.is_validating, run.is_sampling = True, run.task.samples_its_batches
    try:
        metrics, errors = validate(run.evaluator, dataset, run.task)
        run.is_sampling = False
        if run.own_metrics and math.isfinite(metrics["loss"]):
            metrics = run.own_metrics.added_to(metrics, run.evaluator)
    finally:
        run.is_validating = False
    if not math.isfinite(metrics["loss"]):
        raise NonFiniteError(
            f"The validation loss is {metrics['loss']}. Lower the learning rate, or look for very large values in "
            f"{dataset.name}."
        )
    if run.best_metric:
        _require_metric(run.best_metric.name, metrics)
        errors = None  # the test for noise is of the task's metric
    run.history.add(run.position, metrics, errors)


def _require_metric(name: str, metrics: Metrics) -> None:
    numbers = [key for key, value in metrics.items() if isinstance(value, float | None)]
    if name not in numbers:
        raise InputError(f"There is no metric {name!r} to choose the best step by. Choose one of {', '.join(numbers)}.")


def _rows_per_rank(run: Run, dataset: Dataset) -> int:
    size = run.batching.size if run.batching.is_fixed else min(run.batching.size, len(dataset))
    return ceil_divide(size, run.ranks.size)


def _check_data(run: Run) -> None:
    """Find a bad label or index now, and not after hours of training."""
    loss = run.evaluator.loss
    ignored = [loss.ignore_index] if isinstance(loss, ClassLoss) and loss.ignore_index else []
    for dataset in filter(None, (run.training, run.validation)):
        run.batching.count(dataset)  # this refuses a dataset that fills no batch
        suspects, size = dataset.extreme_rows(ignored), _rows_per_rank(run, dataset)
        for start in range(0, len(suspects), size):
            rows = np.resize(suspects[start : start + size], size)
            with naming_rows(dataset, rows[: len(suspects) - start]):
                run.trainer.evaluate(run.task.stand_in_batch(dataset, rows), outputs=())


def _try_last_update(run: Run, rows: Array) -> None:
    """Refuse last weights that are so large that all logits overflow. No step follows to show that."""
    if run.validation:  # it has been scored
        return
    batch = run.task.stand_in_batch(run.training, np.resize(rows, _rows_per_rank(run, run.training)))
    loss = float(run.trainer.evaluate(batch, outputs=())["loss"])
    if not math.isfinite(loss):
        raise NonFiniteError(f"The loss of its last weights is {loss}. Lower the learning rate.")


def _refuse_mostly_skipped(run: Run) -> None:
    skipped = run.trainer.skipped_steps
    if skipped > run.trainer.step_count + run.total_steps - run.position:
        raise NonFiniteError(
            f"Most of its steps are skipped ({skipped:,} so far), since their gradients overflow. Give "
            f"a smaller {option('loss_scale')}, or use {option('precision', 'bfloat16')}."
        )
