"""`benday train`"""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from benday.cli import common
from benday.cli.common import print_json, progress_bar, say
from benday.data.dataset import Dataset, read_dataset
from benday.data.fitting import Batching, Fit
from benday.errors import InputError, suggest
from benday.files import check_writable
from benday.ir.types import is_float
from benday.onnx_io.model import Model, document_of, load
from benday.onnx_io.protos import tensor_names
from benday.report.sizes import format_bytes
from benday.trainer import Trainer
from benday.training.losses import L1, MSE, CrossEntropy, Loss
from benday.training.optimizers import SGD, Adam, AdamW, Optimizer

LOSSES: dict[str, Any] = {"cross-entropy": CrossEntropy, "mse": MSE, "l1": L1}
OPTIMIZERS: dict[str, Any] = {each.__name__.lower(): each for each in (SGD, Adam, AdamW)}
INTERRUPTED = 130
SECONDS_BETWEEN_LOG_LINES = 30

OptimizerName = Annotated[str, typer.Option("--optimizer", metavar="NAME", help=f"One of {', '.join(OPTIMIZERS)}.")]
LossName = Annotated[
    str | None,
    typer.Option(
        "--loss",
        metavar="NAME[:TENSOR]",
        help=f"One of {', '.join(LOSSES)}, on TENSOR or else the model's output; or the name of a loss tensor in the "
        "model. Default: cross-entropy for integer labels, mse for float ones.",
    ),
]


def train(
    model_path: common.ModelArgument,
    data: Annotated[Path, typer.Argument(help="A .npz file with an array per model input, and `labels`.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the trained ONNX model.")],
    epochs: Annotated[int | None, typer.Option(min=1, help="Passes over the data. Default: 1.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Stop after this many updates.")] = None,
    batch_size: common.BatchSize = None,
    lr: Annotated[float | None, typer.Option(min=0, help="Learning rate. Default: the optimizer's.")] = None,
    optimizer_name: OptimizerName = "adamw",
    momentum: Annotated[float | None, typer.Option(min=0, help="For optimizers that have one.")] = None,
    weight_decay: Annotated[float | None, typer.Option(min=0, help="Default: the optimizer's.")] = None,
    loss_name: LossName = None,
    validation: Annotated[
        str | None, typer.Option(metavar="FILE|SHARE", help="Data to score after each epoch, or a share to hold out.")
    ] = None,
    trainable: common.Trainable = None,
    frozen: common.Frozen = None,
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="TENSOR", help="Also report this tensor from the last step.")
    ] = None,
    batch_norm: common.BatchNorm = common.BatchNormChoice.file,
    threads: common.Threads = None,
    seed: common.Seed = 0,
    repair: common.Repair = True,
    as_json: common.Json = False,
) -> None:
    """Train or fine-tune a model, and write the result as plain ONNX."""
    check_writable(output)
    model = load(model_path, repair=repair)
    training = read_dataset(data, model.inputs, ["labels"])
    training, held_out = _with_validation(training, validation, model, seed)
    loss = choose_loss(loss_name, model, training)
    optimizer = choose_optimizer(optimizer_name, lr=lr, momentum=momentum, weight_decay=weight_decay)
    trainer = Trainer(
        model,
        loss,
        optimizer,
        trainable=trainable or None,
        frozen=frozen or (),
        outputs=outputs or (),
        threads=threads,
        seed=seed,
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


def choose_optimizer(name: str, **given: float | None) -> Optimizer:
    if name.lower() not in OPTIMIZERS:
        raise InputError(f"There is no optimizer {name!r}. {suggest(name, OPTIMIZERS)}")
    optimizer: Optimizer = OPTIMIZERS[name.lower()]()
    for setting, value in given.items():
        if value is not None:
            setattr(optimizer, setting, value)
    return optimizer


def choose_loss(given: str | None, model: Model, data: Dataset) -> Loss | str:
    if given in tensor_names(document_of(model).graph) and given not in LOSSES:
        return str(given)
    labels = data.arrays.get("labels")
    kind, _, tensor = (
        given or ("mse" if labels is not None and is_float(labels.dtype) else "cross-entropy")
    ).partition(":")
    spellings = {name.replace("-", ""): loss for name, loss in LOSSES.items()}
    loss = spellings.get(kind.lower().replace("-", "").replace("_", ""))
    if loss is None:
        raise InputError(
            f"--loss is {given!r}, which is no loss and no tensor. {suggest(kind, [*LOSSES, *model.outputs])}"
        )
    if labels is None:
        raise InputError(f"{data.name} has no array 'labels'. Add one, or name a loss tensor of the model with --loss.")
    if not tensor and len(model.outputs) > 1 and "logits" not in model.outputs:
        raise InputError(f"The model has the outputs {list(model.outputs)}. Choose one, as in --loss {kind}:NAME.")
    tensor = tensor or ("logits" if "logits" in model.outputs else next(iter(model.outputs)))
    shape = model.outputs[tensor].shape if tensor in model.outputs else None
    if loss is CrossEntropy and shape and len(shape) > 2 and _classes_come_first(shape, labels.shape):
        return CrossEntropy(tensor, axis=1)
    chosen: Loss = loss(tensor)
    return chosen


def _classes_come_first(scores: tuple[int | str | None, ...], labels: tuple[int, ...]) -> bool:
    """As in segmentation, where scores are [batch, class, ...]. Classes are last wherever that fits too."""

    def fits(axis: int) -> bool:
        rest = (*scores[1:axis], *scores[axis + 1 :])
        agree = all(not isinstance(a, int) or a == b for a, b in zip(rest, labels[1:], strict=False))
        return isinstance(scores[axis], int) and len(labels) == len(scores) - 1 and agree

    return fits(1) and not fits(len(scores) - 1)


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
    common.results.print(
        common.printable("\n".join([*lines, f"Wrote {output} after {fit.trainer.step_count:,} steps."]))
    )


def _run_with_progress(fit: Fit) -> None:
    with progress_bar() as bar:
        task = bar.add_task("Training", total=fit.total_steps, completed=fit.position, note="compiling")
        logged = time.monotonic()

        def after_step() -> None:
            nonlocal logged
            recent = fit.losses[-20:]
            bar.update(task, completed=fit.position, note=(note := f"loss {sum(recent) / len(recent):.4f}"))
            if not common.notices.is_terminal and time.monotonic() > logged + SECONDS_BETWEEN_LOG_LINES:
                logged = time.monotonic()
                say(f"Step {fit.position} of {fit.total_steps}: {note}, {bar.tasks[0].time_remaining or 0:.0f} s left")

        def after_epoch(epoch: int) -> None:
            held_out = f"; held-out {describe_metrics(fit.metrics)}" if fit.metrics else ""
            say(f"Epoch {epoch}: loss {fit.recent_loss:.4f}{held_out}")

        fit.run(after_step, after_epoch)
