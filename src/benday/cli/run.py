"""`benday run`"""

import zipfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benday.cli import options, terminal
from benday.data.dataset import read_dataset
from benday.data.fitting import Batching, predict
from benday.files import check_writable, replacing
from benday.onnx_io.model import load
from benday.runner import Runner


def run(
    model_path: options.ModelArgument,
    data: Annotated[Path, typer.Argument(help="A .npz file with an array per model input.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the results, as .npz.")],
    outputs: options.Outputs = None,
    level: options.Level = options.LevelChoice.default,
    enable: options.Enable = None,
    disable: options.Disable = None,
    plugin: options.Plugin = None,
    batch_size: options.BatchSize = None,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Run a model on every row of a file."""
    check_writable(output)
    model, patterns = load(model_path), options.choose_patterns(level, enable, disable, plugin)
    dataset = read_dataset(data, model.inputs)
    runner, batching = (
        Runner(model, outputs=outputs or None, patterns=patterns, threads=threads),
        Batching.choose(model.inputs, batch_size),
    )
    del model
    with terminal.progress_bar() as bar:
        task = bar.add_task("Running", total=len(dataset), note="rows")
        results = predict(runner, dataset, batching, lambda rows: bar.advance(task, rows))
    # numpy.savez takes the names as keywords, so it cannot store an output that is called "file".
    with replacing(output) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    shapes = {name: list(array.shape) for name, array in results.items()}
    if as_json:
        terminal.print_json({"rows": len(dataset), "outputs": shapes, "output": str(output)})
    else:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        terminal.print_text(f"Wrote {output}: {listed}.")
