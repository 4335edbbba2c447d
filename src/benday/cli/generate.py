"""`benday generate`"""

import re
import sys
from typing import Annotated

import typer

from benday.cli import options, terminal
from benday.cli.groups import Plugins
from benday.generation.sampling import Sampling
from benday.runtime.machine import Machine
from benday.tasks.jobs.generating import USUAL_NEW_TOKENS, Generation

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def generate(
    *,
    model_path: options.ModelArgument,
    prompt: Annotated[
        str, typer.Argument(help="A user's message for a model with a chat template, or else the text to go on from.")
    ],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after so many tokens.")] = USUAL_NEW_TOKENS,
    temperature: Annotated[float, typer.Option(min=0, help="Above 0 it samples. 0 takes the likeliest token.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that have this share.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="Decides what is sampled.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Go on from the prompt as it is, with no chat template.")] = False,
    tokenizer: options.Tokenizer = None,
    _plugins: Plugins,
    device: options.Device = "cpu",
    threads: options.Threads = None,
) -> None:
    """Write text after a prompt, as it comes."""
    generation = Generation(model_path, Sampling(temperature, top_p, seed), tokenizer, Machine(device, threads), raw)
    terminal.say_notes(generation.notes)
    for piece in generation.stream(prompt, max_new_tokens):
        # A model's text must not drive the terminal. A file gets it as it is.
        print(
            CONTROLS.sub(lambda found: repr(found[0])[1:-1], piece) if sys.stdout.isatty() else piece,
            end="",
            flush=True,
        )
    print(flush=True)
    terminal.say_notes(generation.notes)
