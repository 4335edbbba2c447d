"""`benday generate`"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from benday.base.errors import InputError, MemoryLimitError
from benday.base.progress import activity, showing
from benday.cli import options, terminal
from benday.cli.groups import Plugins
from benday.generation.sampling import Sampling
from benday.runtime.machine import Machine
from benday.tasks.jobs.dialogue import Dialogue
from benday.tasks.jobs.generating import USUAL_NEW_TOKENS, Generation, Prompt, user_message

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
PROMPT_SIGN = ">>> "
END_KEY = "Ctrl-Z and Enter" if sys.platform == "win32" else "Ctrl-D"


def _print_as_it_comes(pieces: Iterator[str]) -> None:
    """Print a text on a line of its own. Until it starts, the display shows what Benday is waiting for."""
    with activity("Reading the prompt"):
        first = next(pieces)
    with showing(False):  # a spinner would write over the unfinished line
        try:
            for piece in chain([first], pieces):
                # A model's text must not drive the terminal. A file gets it as it is.
                shown = CONTROLS.sub(lambda found: repr(found[0])[1:-1], piece) if sys.stdout.isatty() else piece
                print(shown, end="", flush=True)
        finally:
            print(flush=True)


def _typed_line() -> str:
    if sys.stdout.isatty():
        return input(PROMPT_SIGN)
    print(PROMPT_SIGN, end="", file=sys.stderr, flush=True)  # standard output is for the answers alone
    return input()


def _talk_in_terminal(dialogue: Dialogue, notes: list[str]) -> None:
    """Answer the user's messages until the input ends. Ctrl-C and a refused message do not end the conversation."""
    with suppress(ImportError):  # it gives `input` editing and a history, and Windows has those without it
        import_module("readline").parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    terminal.say(f"Ctrl-C stops an answer, and {END_KEY} ends the conversation.")
    while True:
        try:
            text = _typed_line()
        except KeyboardInterrupt:
            terminal.say(f"\n{END_KEY} ends the conversation.")
            continue
        except EOFError:
            terminal.say("")
            return
        if not text.strip():
            continue
        try:
            with closing(dialogue.answer(text)) as answer:
                _print_as_it_comes(answer)
        except KeyboardInterrupt:
            notes.append("The answer was stopped.")
        except (InputError, MemoryLimitError) as error:
            terminal.say(f"error: {error}")
        terminal.say_notes(notes)
        terminal.say("")


def _answer_lines(dialogue: Dialogue, lines: Iterable[str], notes: list[str]) -> None:
    try:
        for line in filter(str.strip, lines):
            _print_as_it_comes(dialogue.answer(line.rstrip("\r\n")))
            terminal.say_notes(notes)
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not text in {error.encoding}. Convert it.") from error


def generate(
    *,
    model_path: options.ModelArgument,
    prompt: Annotated[
        str | None,
        typer.Argument(
            help="A user's message for a model with a chat template, or else the text to go on from. Without it, "
            "each line of standard input is the next message of a conversation."
        ),
    ] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="An image before the prompt. It may be repeated.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after so many tokens.")] = USUAL_NEW_TOKENS,
    temperature: Annotated[float, typer.Option(min=0, help="Above 0 it samples. 0 takes the likeliest token.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample among the likeliest tokens that have this share.")] = 1,
    seed: Annotated[int, typer.Option(min=0, help="Decides what is sampled.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Go on from the prompt as it is, with no chat template.")] = False,
    chat_template_kwargs: Annotated[
        str | None,
        typer.Option(metavar="JSON", help="""Arguments of the chat template, such as '{"enable_thinking": false}'."""),
    ] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Round no activations, KV cache or output head, which is slower.")
    ] = False,
    tokenizer: options.Tokenizer = None,
    _plugins: Plugins,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    memory_limit: options.MemoryLimit = None,
) -> None:
    """Write text after a prompt, or hold a conversation."""
    images = image or []
    if raw and (prompt is None or system is not None or images):
        raise InputError(
            "--raw goes on from a prompt with no chat template. Give a prompt, and leave out --system and --image."
        )
    sampling, machine = Sampling(temperature, top_p, seed), Machine(device, threads, memory_limit)
    with activity("Loading the model"):
        generation = Generation(
            model_path, sampling, tokenizer, machine, raw, chat_template_kwargs, prompt is None, exact, bool(images)
        )
    terminal.say_notes(generation.notes)
    if prompt is not None:
        opening = [{"role": "system", "content": system}] if system else []
        messages: Prompt = [*opening, user_message(prompt, images)]
        _print_as_it_comes(generation.stream(messages if system or images else prompt, max_new_tokens))
        terminal.say_notes(generation.notes)
    elif sys.stdin.isatty():
        _talk_in_terminal(Dialogue(generation, system, max_new_tokens, images), generation.notes)
    else:
        _answer_lines(Dialogue(generation, system, max_new_tokens, images), sys.stdin, generation.notes)
