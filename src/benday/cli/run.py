"""`benday run`"""

import zipfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benday.cli import common
from benday.data.dataset import read_dataset
from benday.data.fitting import Batching, predict
from benday.files import check_writable, replacing
from benday.onnx_io.model import load
from benday.runner import Runner


def run(
    model_path: common.ModelArgument,
    data: Annotated[Path, typer.Argument(help="A .npz file with an array per model input.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the results, as .npz.")],
    outputs: Annotated[
        list[str] | None, typer.Option(metavar="TENSOR", help="A tensor to compute. Default: the model's outputs.")
    ] = None,
    batch_size: common.BatchSize = None,
    threads: common.Threads = None,
    as_json: common.Json = False,
) -> None:
    """Run a model on every row of a file."""
    check_writable(output)
    model = load(model_path)
    dataset = read_dataset(data, model.inputs)
    runner, batching = (
        Runner(model, outputs=outputs or None, threads=threads),
        Batching.choose(model.inputs, batch_size),
    )
    del model
    with common.progress_bar() as bar:
        task = bar.add_task("Running", total=len(dataset), note="rows")
        results = predict(runner, dataset, batching, lambda rows: bar.advance(task, rows))
    # numpy.savez takes the names as keywords, so it cannot store an output that is called "file".
    with replacing(output) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in results.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
    shapes = {name: list(array.shape) for name, array in results.items()}
    if as_json:
        common.print_json({"rows": len(dataset), "outputs": shapes, "output": str(output)})
    else:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        common.results.print(common.printable(f"Wrote {output}: {listed}."))
