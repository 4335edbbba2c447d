"""`benday evaluate`"""

from typing import Annotated

import typer

from benday.cli import options, terminal
from benday.cli.groups import Plugins
from benday.data.finding.finder import FileList
from benday.models.loading import load
from benday.runtime.machine import Machine
from benday.tasks.catalog import all_tasks
from benday.tasks.jobs.evaluating import scored
from benday.tasks.metrics.describing import describe_metrics, detail_lines


def evaluate(
    *,
    model_path: options.ModelArgument,
    data: Annotated[list[str], typer.Argument(help="Data as for train. Of several splits, the test split is scored.")],
    task: Annotated[
        str | None,
        typer.Option(metavar=f"[{'|'.join(all_tasks())}]", help="Default: the one that the model was made for."),
    ] = None,
    text: options.Text = None,
    label: options.Label = None,
    tokenizer: options.Tokenizer = None,
    max_length: options.MaxLength = None,
    encoding: options.Encoding = None,
    chat_template_kwargs: options.ChatTemplateKwargs = None,
    language: options.Language = None,
    batch_size: options.BatchSize = None,
    _plugins: Plugins,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    memory_limit: options.MemoryLimit = None,
    as_json: options.Json = False,
) -> None:
    """Score a model on labelled data, by the metrics of its task.

    \b
    benday evaluate tuned test.csv
    benday evaluate hf://HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl --task chat
    """
    metrics, notes, warnings = scored(
        load(model_path),
        FileList(data),
        task,
        batch_size,
        Machine(device, threads, memory_limit),
        text=text,
        label=label,
        tokenizer=tokenizer,
        max_length=max_length,
        encoding=encoding,
        chat_template_kwargs=chat_template_kwargs,
        language=language,
    )
    for note in (*notes, *(warnings if as_json else ())):
        terminal.say(f"note: {note}")
    if as_json:
        terminal.print_json(metrics)
    else:
        terminal.print_text(
            "\n".join([f"{describe_metrics(metrics).capitalize()}.", *detail_lines(metrics), *warnings])
        )
