"""`benday plan`"""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numpy.typing import ArrayLike

from benday.api.runner import inference_engine
from benday.api.selection import checked_patterns
from benday.base.errors import InputError
from benday.base.files import check_writable
from benday.cli import options
from benday.cli.groups import CompilerOptions, StepOptions
from benday.cli.outlook import Outlook
from benday.cli.shapes import Shapes, stand_in_batch, stand_in_labels
from benday.cli.terminal import print_json, print_text
from benday.ir.types import Array, is_float
from benday.models.loading import load
from benday.planning.schedule import LAUNCHED
from benday.report.plan import Plan
from benday.runtime.training.parameters import checked_objective, select_parameters
from benday.runtime.training.settings import TrainerSettings
from benday.runtime.training.step import TrainStep
from benday.tasks.named_losses import loss_named
from benday.training.step_spec import SCALE

SLOWEST_SHOWN = 25


def plan(
    *,
    model_path: options.ModelArgument,
    shapes: Shapes = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as one page.")] = None,
    explain: Annotated[list[str] | None, typer.Option(metavar="TENSOR", help="Say what became of a tensor.")] = None,
    profile: Annotated[bool, typer.Option("--profile", help="Run it on made-up data, and time each kernel.")] = False,
    ir: Annotated[bool, typer.Option("--ir", help="Print the graph's ops, as they are before fusion.")] = False,
    source: Annotated[bool, typer.Option("--source", help="Print the kernels' C, or their CUDA C++.")] = False,
    inference: Annotated[bool, typer.Option("--inference", help="Plan a run, not a training step.")] = False,
    step: StepOptions,
    offload: options.Offload = None,
    repair: options.Repair = True,
    as_json: options.Json = False,
) -> None:
    """Show the memory that a training step needs, what fits this machine, and about how long a step takes."""
    _refuse_idle_options(step, offload, inference)
    if html:
        check_writable(html, spared=[model_path])
    model, arguments = step.adapted(load(model_path, repair=repair), is_blank=True), step.for_trainer()
    batch = stand_in_batch(model.inputs, shapes or [])
    settings = TrainerSettings(**arguments, offload=offload)
    coefficients: ArrayLike = ()
    if inference:
        engine, entry_point = inference_engine(model, step.outputs or None, arguments["patterns"], step.machine)
    else:
        loss = loss_named(step.loss or "cross-entropy", model)
        checked_objective(model, loss)
        names, patterns = select_parameters(model, loss, settings), checked_patterns(settings.patterns)
        train_step = TrainStep(model, loss, names, step.optimizer(), settings, patterns)
        engine, entry_point = train_step.engine, train_step.entry_point
        coefficients = train_step.grouping.coefficients(0)
        batch = stand_in_labels(model, loss, batch) | batch
    result, timed = engine.plan(entry_point, batch), []
    outlook = Outlook(engine, entry_point, batch)
    if profile:
        engine.load_weights(model, settings.offload_folder)
        engine.store.write(SCALE, 1)
        timed = _timed_kernels(result, engine.profile(entry_point, _made_up(batch), coefficients))
    explanations = {name: result.explain(name) for name in explain or ()}
    listings = ({"ir": result.ir()} if ir else {}) | ({"source": result.source()} if source else {})
    if html:
        result.save_html(html)
    if as_json:
        print_json(
            result.to_json()
            | outlook.to_json()
            | listings
            | ({"profile": timed} if profile else {})
            | ({"explanations": explanations} if explanations else {})
        )
    else:
        parts = [*listings.values(), str(result), str(outlook), *explanations.values()]
        print_text("\n\n".join([*parts, _profile_table(timed)] if profile else parts))


def _refuse_idle_options(step: StepOptions, offload: Path | None, inference: bool) -> None:
    of_model = ("lora", "lora_alpha", "lora_dropout", "lora_targets", "dora", "base_bits")
    of_any_run = (*vars(CompilerOptions()), *of_model)
    given = [name for name, usual in vars(StepOptions()).items() if getattr(step, name) not in (usual, [])]
    if offload:
        given.append("offload")
    if inference and (idle := [name for name in given if name not in of_any_run]):
        flags = ", ".join(f"--{name.removesuffix('_name').replace('_', '-')}" for name in idle)
        raise InputError(
            f"--inference plans a run, and only a training step has a use for {flags}. Drop one or the other."
        )


def _made_up(batch: dict[str, Array]) -> dict[str, Array]:
    """Return a batch of made-up values, for profiling.

    Ones attend to every token and are valid as ids, and zero is the one label that is always valid.
    """
    random = np.random.default_rng(0)
    made_up: dict[str, Array] = {}
    for name, array in batch.items():
        if name == "labels":
            made_up[name] = array
        elif is_float(array.dtype):
            made_up[name] = random.random(array.shape)
        else:
            made_up[name] = np.ones_like(array)
    return made_up


def _timed_kernels(plan: Plan, seconds: Array) -> list[dict[str, Any]]:
    kernels = [
        kernel | {"number": number}
        for number, kernel in enumerate(plan.to_json()["kernels"])
        if kernel["kind"] in LAUNCHED
    ]
    return [kernel | {"seconds": float(second)} for kernel, second in zip(kernels, seconds, strict=True)]


def _profile_table(timed: list[dict[str, Any]]) -> str:
    total = sum(kernel["seconds"] for kernel in timed)
    lines = [f"{total * 1e3:.3f} ms in {len(timed)} kernels. The slowest (--json has all):"]
    for kernel in sorted(timed, key=lambda kernel: -kernel["seconds"])[:SLOWEST_SHOWN]:
        share = f"{kernel['seconds'] * 1e3:9.3f} ms {kernel['seconds'] / total:6.1%}"
        lines.append(
            f"{share}  {kernel['number']:5}  {kernel['phase']:8}  {' + '.join(kernel['ops'])}  {kernel['name']}"
        )
    return "\n".join(lines)
