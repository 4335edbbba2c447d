"""A trainer's step, evaluation and state, as stand-alone C."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from benday.backends.cpu.standalone.formula import Formula, text_of
from benday.backends.cpu.standalone.library import Library
from benday.backends.cpu.standalone.targets import processor_named
from benday.backends.cpu.standalone.text import check_prefix
from benday.backends.executable import Executable
from benday.backends.store import StoreLayout
from benday.base.errors import InputError, MemoryLimitError
from benday.base.files import PathLike
from benday.base.folders import check_folder, replacing_folder
from benday.base.mapped import require_unchanged
from benday.distributed.replicas import together
from benday.ir.arrays import is_finite
from benday.ir.types import UINT8, Array
from benday.runtime.batches import Batch
from benday.runtime.checkpoints.device_state import DeviceState
from benday.runtime.compiling.available_memory import check_tensors
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.training.exporter import ModelExporter
from benday.runtime.training.state import TrainState
from benday.runtime.training.step import TrainStep
from benday.training.optimizers.groups import learning_rate_at
from benday.training.step_spec import GRADIENT, STEPS, EntryPoint


def export_c(
    step: TrainStep, state: TrainState, exporter: ModelExporter, folder: PathLike, batch: Batch, name: str, target: str
) -> Library:
    """Write the step as a C library. With replicas it is the step of one process, which rank 0 writes."""
    check_prefix(name)
    step.follow_optimizer()
    step.require_one_pass("The C export")
    processor, checkpoint = processor_named(target), state.checkpoint(folder)
    store, step_spec = step.engine.store, step.engine.step_spec.alone()
    exporter.require_finite(merged=False)
    if not step_spec.trainable:
        raise InputError("Nothing would train, since the loss depends on no trainable parameter. Choose others.")
    machine = replace(step.machine, device="cpu")
    threads = machine.threads or 1
    backend = (
        machine.backend(low_precision=step_spec.low_precision, may_use_blas=False)
        if target == "host"
        else processor.backend(threads, step_spec.low_precision)
    )

    def borrow(name: str) -> Array:
        if step.engine.step_spec.is_sharded(("weight", name)):
            return np.ascontiguousarray(state.weight(name).transpose(step_spec.order_of(name))).reshape(-1).view(UINT8)
        return store.borrow(name)

    with together(step.engine.replicas):
        if not step.engine.step_spec.rank:
            check_folder(folder)
        layout = StoreLayout.of(step_spec, backend.target.alignment)
        device_state = DeviceState(layout, {"name": name, **checkpoint.device_metadata()})
        given = step.engine.validator.arrays(EntryPoint("step", (), True), batch)
        library = Library(
            name=name,
            target=target,
            threads=backend.threads,
            executables=dict(
                _images(
                    step, list(state.model.outputs), Compiler(step_spec, step.engine.compiler.patterns, backend), batch
                )
            ),
            input_order=[*step_spec.network.inputs, *given],
            unchecked=[name for name, array in given.items() if not is_finite(array)],
            coefficients=list(_coefficients(step)),
            learning_rate=learning_rate_at(step.optimizer.lr, step.engine.counter(STEPS)),
            signature=device_state.signature,
            state_start=len(device_state.header),
            state_bytes=device_state.size,
        )
        if not step.engine.step_spec.rank:
            notes: dict[str, Any] = {"format": "c"}
            with replacing_folder(folder, notes) as written:
                notes["built"] = library.write(written, borrow)
                device_state.write(written / f"{name}.state", state.tensors.read)
                require_unchanged(store.files)
    return library


def _images(
    step: TrainStep, model_outputs: list[str], compiler: Compiler, batch: Batch
) -> Iterator[tuple[str, Executable]]:
    validator = step.engine.validator

    def executable(entry_point: EntryPoint) -> Executable:
        compiled = compiler.compile(entry_point, validator.arrays(entry_point, batch))
        check_tensors(compiled.program.graph)
        return compiled.executable

    yield "step", executable(EntryPoint("step", (), True))
    yield "evaluate", executable(EntryPoint("evaluate", (), True))
    asked = [name for name in step.entry_point.outputs if not name.startswith(GRADIENT)]
    own = [name for name in model_outputs if name != step.loss]
    fed = [
        name
        for name in own
        if all(needed in batch for needed in validator.required_inputs(EntryPoint("evaluate", (name,))))
    ]
    try:
        if names := tuple(dict.fromkeys((*fed, *asked))):
            yield "predict", executable(EntryPoint("evaluate", names))
    except MemoryLimitError as error:  # a step makes a large head's logits in chunks
        warnings.warn(f"The export cannot predict, since the outputs do not fit: {error}", stacklevel=4)


def _coefficients(train_step: TrainStep) -> Iterator[str]:
    """The C's argument is the optimizer's own rate. A group with another keeps its ratio to that."""
    optimizer = train_step.optimizer
    for settings in train_step.grouping.settings:
        own, usual = settings["lr"], optimizer.lr
        rate: Any = Formula("rate")
        if own != usual:
            if callable(own) or callable(usual) or not usual:
                raise InputError(
                    "The exported step takes one learning rate, and scales it for each group. So where a group has its "
                    "own, give it and the optimizer numbers above 0, and apply the schedule in C."
                )
            rate *= own / usual
        step: Any = Formula("step")
        for first, later in zip(
            *(optimizer.coefficients(settings, rate, at_step) for at_step in (0, step)), strict=True
        ):
            yield text_of(later) if first == later else f"before ? {text_of(later)} : {text_of(first)}"
