"""`benday run`"""

import zipfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benday.api.runner import Runner
from benday.base.errors import InputError
from benday.base.files import check_writable, replacing
from benday.base.progress import activity
from benday.cli import options, terminal
from benday.cli.groups import CompilerOptions
from benday.data.collation.image_chats import ImageChatDataset
from benday.data.finding.finder import FileList, find_source, local_paths
from benday.data.finding.splits import TEST
from benday.data.tables.writing import SHEET_SUFFIXES, write_sheet
from benday.ir.types import Array
from benday.models.loading import load
from benday.models.model import Model
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.heads.head import EMBEDDING
from benday.tasks.jobs.predicting import Prediction, fills_masks, for_embedding
from benday.tasks.jobs.running import joined, run_batches
from benday.tasks.reading.files import media_of


def run(
    *,
    model_path: options.ModelArgument,
    data: Annotated[
        list[str],
        typer.Argument(help="Data as for train; labels are not needed. Plain text is a row per line."),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="A .csv, .tsv or .jsonl file for predictions, or a .npz for raw outputs."),
    ],
    text: options.Text = None,
    tokenizer: options.Tokenizer = None,
    encoding: options.Encoding = None,
    language: options.Language = None,
    compiler: CompilerOptions,
    batch_size: options.BatchSize = None,
    as_json: options.Json = False,
) -> None:
    """Run a model on every row of a file."""
    check_writable(output, spared=local_paths(FileList(data)))
    is_sheet = output.suffix.lower() in SHEET_SUFFIXES
    if not is_sheet and output.suffix.lower() not in ("", ".npz"):
        raise InputError(
            f"Benday writes no {output.suffix} files. End the name in {', '.join(SHEET_SUFFIXES)} or .npz."
        )
    if is_sheet and compiler.outputs:
        raise InputError(f"--outputs chooses tensors for a .npz file, and {str(output)!r} takes predictions. Drop one.")
    model, patterns = load(model_path), compiler.patterns()
    notes: list[str] = []
    source = find_source(FileList(data), TEST, media_of(model), notes)
    check_writable(output, spared=source.paths)
    terminal.say_notes(notes)
    raw = _outputs_by_row(model) if not fills_masks(model) and not TaskConfig.of(model).name else []
    if not compiler.outputs and not (is_sheet and fills_masks(model)):
        model = for_embedding(model, source)
    prediction = Prediction(
        model,
        source,
        batch_size,
        compiler.machine,
        text=text,
        tokenizer=tokenizer,
        encoding=encoding,
        language=language,
    )
    if not is_sheet and prediction.task.name == "transcribe" and not source.is_arrays:
        raise InputError(f"Transcripts are texts, and no arrays. End the name in {', '.join(SHEET_SUFFIXES)}.")
    if not is_sheet and isinstance(prediction.dataset, ImageChatDataset):
        raise InputError(f"Answers about images are texts, and no arrays. End the name in {', '.join(SHEET_SUFFIXES)}.")
    terminal.say_notes(prediction.notes)
    embeds = prediction.output == EMBEDDING and not compiler.outputs
    outputs: list[str] | None
    if is_sheet or (prediction.task.data.has_images and not compiler.outputs):
        outputs = prediction.outputs
    elif embeds:
        outputs = [*raw, EMBEDDING]
    else:
        outputs = compiler.outputs or None
    runner = Runner(model, outputs=outputs, patterns=patterns, **vars(compiler.machine))
    del model
    rows = len(prediction.dataset)
    with activity("Running", rows) as bar:
        if is_sheet:
            columns = prediction.columns(runner, bar.advance)
            write_sheet(output, columns, prediction.task.task_config.labels)
            rows = len(next(iter(columns.values())))  # a long sentence takes several of the dataset's
            shapes = {name: [rows] for name in columns}
        else:
            arrays = joined(run_batches(runner, prediction.dataset, prediction.batching, bar.advance))
            if embeds:
                arrays["embeddings"] = arrays[EMBEDDING] if EMBEDDING in raw else arrays.pop(EMBEDDING)
            _write_arrays(output, arrays)
            shapes = {name: list(array.shape) for name, array in arrays.items()}
    terminal.say_notes(prediction.notes)
    if as_json:
        terminal.print_json({"rows": rows, "outputs": shapes, "output": str(output)})
    else:
        counted = "one prediction" if rows == 1 else f"{rows:,} predictions"
        listed = counted if is_sheet else ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        terminal.print_text(f"Wrote {output}: {listed}.")


def _outputs_by_row(model: Model) -> list[str]:
    """Return the outputs that may be one vector for each row. One for each token would dwarf the embeddings."""
    return [name for name, signature in model.outputs.items() if len(signature.shape or ()) in (1, 2)]


def _write_arrays(path: Path, arrays: dict[str, Array]) -> None:
    """Write a .npz file.

    numpy.savez takes the names as keywords, so it cannot store an output that is called "file".
    """
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
