"""`benday evaluate`"""

from typing import Annotated

import typer

from benday.cli import options, terminal
from benday.cli.groups import Plugins
from benday.data.finding.finder import FileList
from benday.models.loading import load
from benday.runtime.machine import Machine
from benday.tasks.jobs.evaluating import scored
from benday.tasks.metrics.describing import describe_metrics, detail_lines


def evaluate(
    *,
    model_path: options.ModelArgument,
    data: Annotated[list[str], typer.Argument(help="Data as for train. Of several splits, the test split is scored.")],
    text: options.Text = None,
    label: options.Label = None,
    tokenizer: options.Tokenizer = None,
    encoding: options.Encoding = None,
    batch_size: options.BatchSize = None,
    _plugins: Plugins,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Score a model on labelled data, by the metrics of its task."""
    reading = {"text": text, "label": label, "tokenizer": tokenizer, "encoding": encoding}
    metrics, notes, warnings = scored(load(model_path), FileList(data), batch_size, Machine(device, threads), **reading)
    for note in (*notes, *(warnings if as_json else ())):
        terminal.say(f"note: {note}")
    if as_json:
        terminal.print_json(metrics)
    else:
        terminal.print_text(
            "\n".join([f"{describe_metrics(metrics).capitalize()}.", *detail_lines(metrics), *warnings])
        )
