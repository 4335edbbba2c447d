"""`benday train`"""

import time
from pathlib import Path
from typing import Annotated

import typer

from benday.cli import options, terminal
from benday.cli.terminal import print_json, progress_bar, say
from benday.data.dataset import Dataset, read_dataset
from benday.data.fitting import Batching, Fit
from benday.errors import InputError
from benday.files import check_writable
from benday.ir.types import is_float
from benday.onnx_io.model import Model, document_of, load
from benday.report.sizes import format_bytes
from benday.trainer import Trainer

INTERRUPTED = 130
SECONDS_BETWEEN_LOG_LINES = 30


def train(
    model_path: options.ModelArgument,
    data: Annotated[Path, typer.Argument(help="A .npz file with an array per model input, and `labels`.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the trained ONNX model.")],
    epochs: Annotated[int | None, typer.Option(min=1, help="Passes over the data. Default: 1.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many updates.")] = None,
    batch_size: options.BatchSize = None,
    lr: Annotated[float | None, typer.Option(min=0, help="Learning rate. Default: the optimizer's.")] = None,
    optimizer_name: options.OptimizerName = "adamw",
    momentum: options.Momentum = None,
    weight_decay: Annotated[float | None, typer.Option(min=0, help="Default: the optimizer's.")] = None,
    loss_name: options.LossName = None,
    validation: Annotated[
        str | None, typer.Option(metavar="FILE|SHARE", help="Data to score after each epoch, or a share to hold out.")
    ] = None,
    trainable: options.Trainable = None,
    frozen: options.Frozen = None,
    outputs: options.Outputs = None,
    micro_batches: options.MicroBatches = 1,
    clip_norm: options.ClipNorm = None,
    level: options.Level = options.LevelChoice.default,
    enable: options.Enable = None,
    disable: options.Disable = None,
    plugin: options.Plugin = None,
    batch_norm: options.BatchNorm = options.BatchNormChoice.file,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    repair: options.Repair = True,
    as_json: options.Json = False,
) -> None:
    """Train or fine-tune a model, and write the result as plain ONNX."""
    check_writable(output)
    model = load(model_path, repair=repair)
    training = read_dataset(data, model.inputs, ["labels"])
    training, held_out = _with_validation(training, validation, model, seed)
    labels = training.arrays.get("labels")
    by_labels = "mse" if labels is not None and is_float(labels.dtype) else "cross-entropy"
    loss = options.choose_loss(loss_name or by_labels, model, None if labels is None else labels.shape)
    if labels is None and not isinstance(loss, str):
        raise InputError(f"{training.name} has no array 'labels'. Add one, or name a loss tensor with --loss.")
    optimizer = options.choose_optimizer(optimizer_name, lr=lr, momentum=momentum, weight_decay=weight_decay)
    trainer = Trainer(
        model,
        loss,
        optimizer,
        trainable=trainable or None,
        frozen=frozen or (),
        outputs=outputs or (),
        threads=threads,
        seed=seed,
        patterns=options.choose_patterns(level, enable, disable, plugin),
        micro_batches=micro_batches,
        clip_norm=clip_norm,
        batch_norm=batch_norm.value,
    )
    for note in (*document_of(model).repairs, *document_of(model).cautions):
        say(f"note: {note}")
    batching = Batching.choose(model.inputs, batch_size)
    del model  # the trainer has its own copy of the weights
    limits = [steps, batching.count(training) * (epochs or 1) if epochs or not steps else None]
    run_fit(Fit(trainer, loss, training, held_out, batching, min(filter(None, limits)), seed), output, as_json)


def _with_validation(training: Dataset, given: str | None, model: Model, seed: int) -> tuple[Dataset, Dataset | None]:
    if given is None:
        return training, None
    try:
        share = float(given)
    except ValueError:
        return training, read_dataset(Path(given), model.inputs, ["labels"])
    if not 0 < share < 1:
        raise InputError(f"--validation is {given}. Give a file, or a share between 0 and 1.")
    return training.split(share, seed)


def describe_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(
        f"{key} {value:.2%}" if key == "accuracy" else f"{key} {value:.4f}" for key, value in metrics.items()
    )


def run_fit(fit: Fit, output: Path, as_json: bool) -> None:
    """Train under a progress bar, export, and print the result."""
    fit.check_data()
    plan = fit.trainer.plan(fit.training.batch(fit.training.batches(fit.batching.size)[0]))
    say(f"Training on {len(fit.training):,} rows for {fit.total_steps:,} steps, in {format_bytes(plan.total_bytes)}.")
    del plan
    if fit.batching.is_fixed and any(len(each) % fit.batching.size for each in (fit.training, fit.validation) if each):
        say(f"note: the model takes only batches of {fit.batching.size}, so each pass leaves out the rows left over.")
    try:
        _run_with_progress(fit)
    except KeyboardInterrupt:
        rescued = output.with_name(f"{output.stem}.interrupted{output.suffix}")
        fit.trainer.export(rescued)
        say(f"Interrupted. The weights after step {fit.trainer.step_count} are in {rescued}.")
        raise typer.Exit(INTERRUPTED) from None
    fit.trainer.export(output)
    if as_json:
        result = {"steps": fit.trainer.step_count, "loss": fit.recent_loss, "validation": fit.metrics}
        extra = {name: array.tolist() for name, array in fit.last_outputs.items()}
        print_json(result | {"output": str(output)} | ({"outputs": extra} if extra else {}))
        return
    lines = [f"{name} = {array}" for name, array in fit.last_outputs.items()]
    lines += [f"Held-out {describe_metrics(fit.metrics)}."] if fit.metrics else []
    terminal.print_text("\n".join([*lines, f"Wrote {output} after {fit.trainer.step_count:,} steps."]))


def _run_with_progress(fit: Fit) -> None:
    with progress_bar() as bar:
        task = bar.add_task("Training", total=fit.total_steps, completed=fit.position, note="compiling")
        logged = time.monotonic()

        def after_step() -> None:
            nonlocal logged
            recent = fit.losses[-20:]
            bar.update(task, completed=fit.position, note=(note := f"loss {sum(recent) / len(recent):.4f}"))
            if not terminal.notices.is_terminal and time.monotonic() > logged + SECONDS_BETWEEN_LOG_LINES:
                logged = time.monotonic()
                say(f"Step {fit.position} of {fit.total_steps}: {note}, {bar.tasks[0].time_remaining or 0:.0f} s left")

        def after_epoch(epoch: int) -> None:
            held_out = f"; held-out {describe_metrics(fit.metrics)}" if fit.metrics else ""
            say(f"Epoch {epoch}: loss {fit.recent_loss:.4f}{held_out}")

        fit.run(after_step, after_epoch)
