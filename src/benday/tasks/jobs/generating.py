"""Writing text after a user's prompts."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.options import option
from benday.data.chat.images import image_file
from benday.data.chat.messages import REASONING_KEYS, TOOL, content_images, content_text, read_message
from benday.data.chat.template import Message
from benday.data.chat.template_arguments import ARGUMENTS, Arguments, parsed_arguments
from benday.formats.onnx.reading import Source
from benday.generation.sampling import Sampling
from benday.models.loading import load
from benday.models.model import Model
from benday.runtime.machine import Machine
from benday.tasks.config.model_files import settings_beside
from benday.tasks.config.processors import longest_text, text_settings
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.config.vision import new_catalog
from benday.tasks.jobs.text_generator import TextGenerator

USUAL_NEW_TOKENS = 256
Prompt = str | Sequence[Message]


class _Encoded(NamedTuple):
    ids: list[int]
    continued: list[int]  # the same, if the answer goes on with the prompt's own text


def _checked_message(message: Message) -> Message:
    """Return the message with its content's parts joined, and with tool calls and reasoning in the form of training.

    Any other message may have whatever role and keys the template knows.
    """
    if message["role"] == TOOL or any(message.get(key) for key in ("tool_calls", "function_call", *REASONING_KEYS)):
        try:
            return read_message(message)
        except InputError as error:
            raise InputError(f"A prompt {error}.") from error
    text = content_text(message.get("content"))
    if text is None:
        raise InputError(
            f"A message's content is {message.get('content')!r:.80}. Give a string, or parts that are texts and images."
        )
    return {key: value for key, value in message.items() if value is not None} | {"content": text}


def _images_in(prompt: Prompt) -> list[Any]:
    """Return the source of each image among the parts of a prompt's messages."""
    messages = prompt if isinstance(prompt, Sequence) else ()
    contents = (message.get("content") for message in messages if isinstance(message, Mapping))
    return [source for content in contents for source in content_images(content)]


def _image_file(source: Any) -> Path:
    if source is None:
        raise InputError("A prompt has an image part with no image. Write {'type': 'image', 'path': 'photo.jpg'}.")
    try:
        return image_file(source, [Path()], {})
    except InputError as error:
        raise InputError(f"A prompt {error}.") from error


def user_message(text: str, images: Sequence[PathLike] = ()) -> Message:
    """Return a user's message that shows those images before its text."""
    parts = [{"type": "image", "path": os.fspath(path)} for path in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if parts else text}


def _context_length(model: Model) -> int | None:
    """Return the most tokens that the model was trained on. Rotary positions go on after that, but make nonsense."""
    limits = (longest_text(model), settings_beside(model, "config.json").get("max_position_embeddings"))
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)


class Generation:
    """Generates text for users' prompts, with one model and one way of sampling.

    For a conversation, it keeps the KV cache from one prompt to the next, and stops at the end of the model's context.
    """

    def __init__(
        self,
        model: Model | Source,
        sampling: Sampling,
        tokenizer: PathLike | None,
        machine: Machine,
        raw: bool = False,
        template_arguments: Arguments | str | None = None,
        is_conversation: bool = False,
        exact: bool = False,
        has_images: bool = False,
    ) -> None:
        self._arguments = parsed_arguments(template_arguments)
        model = model if isinstance(model, Model) else load(model)
        text = text_settings(model, TaskConfig.of(model).text, tokenizer, None, USUAL_NEW_TOKENS)
        images = new_catalog(model, text) if has_images else None
        self._generator = TextGenerator(
            model, text, machine, tokenizer, raw, self._arguments, is_conversation, exact, images
        )
        if is_conversation and not self._generator.template:
            raise InputError("The model has no chat template, which a conversation needs. Give a prompt to go on from.")
        self._text, self._sampling, self._raw = text, sampling, raw
        runner_limit = self._generator.generator.runner.longest
        #: The most tokens that a prompt and its answer may have, if there is a limit.
        self.context_length = (_context_length(model) if is_conversation else None) or runner_limit
        self.notes = self._generator.generator.processors.notes(samples=sampling.temperature > 0)
        self.notes += model.inference_warnings

    def _encoded(self, prompt: Prompt) -> _Encoded:
        text_generator, tokenizer = self._generator, self._generator.tokenizer
        if isinstance(prompt, str) and not text_generator.is_chat:
            if self._arguments:
                raise InputError(f"This prompt is read with no chat template. Leave out {option(ARGUMENTS)}.")
            ids = [*tokenizer.frame.before, *self._text.unframed(tokenizer.ids_of([prompt])[0]), *tokenizer.frame.after]
            begin = text_generator.generator.processors.begin
            ids = ids or ([] if begin is None else [begin])
            return _Encoded(ids, [] if text_generator.generator.runner.has_encoder else ids)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        is_list = isinstance(messages, Sequence) and len(messages) > 0
        if not is_list or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise InputError(
                f"A prompt is {prompt!r:.80}. Give a string, or a list of messages that each have a role and content."
            )
        if self._raw:
            raise InputError("A list of messages needs the chat template, which raw turns off. Give a string.")
        encoder, checked = text_generator.start_chat(), list(map(_checked_message, messages))
        if not (images := text_generator.images):
            return _Encoded(encoder.prompt_ids(checked), [])
        numbers = images.numbers_of(list(map(_image_file, _images_in(messages))))
        own = np.array(encoder.prompt_ids(checked, images=images.texts(numbers)))
        return _Encoded(images.coded(own.repeat(images.repeats(own, numbers)[0]), numbers).tolist(), [])

    def prompt_length(self, prompt: Prompt) -> int:
        return len(self._encoded(prompt).ids)

    def _note_lack_of_positions(self, count: int) -> None:
        longest = self.context_length
        subject = "The text stops" if count == 1 else f"{count:,} texts stop"
        if count:
            self.notes.append(f"{subject} early, since the model has positions for only {longest:,} tokens.")

    def texts(self, prompts: Iterable[Prompt], max_new_tokens: int) -> list[str]:
        rows = list(map(self._encoded, prompts))
        answers = self._generator.ids([row.ids for row in rows], max_new_tokens, self._sampling)
        self._note_lack_of_positions(
            sum(len(answer) < max_new_tokens and answer[-1] not in self._generator.ends for answer in answers)
        )
        return [self._generator.text_of(answer, row.continued) for row, answer in zip(rows, answers, strict=True)]

    def stream(self, prompt: Prompt, max_new_tokens: int) -> Iterator[str]:
        text_generator, row, answer = self._generator, self._encoded(prompt), list[int]()
        limit = max_new_tokens
        if self.context_length and not text_generator.generator.runner.has_encoder:
            limit = max(min(limit, self.context_length + 1 - len(row.ids)), 1)

        def tokens() -> Iterator[int]:
            for _, token in text_generator.generator.tokens([row.ids], limit, self._sampling, text_generator.ends):
                answer.append(token)
                yield token

        yield from text_generator.pieces(tokens(), row.continued)
        if answer[-1] not in text_generator.ends:
            self._note_lack_of_positions(len(answer) < max_new_tokens)
            if len(answer) == max_new_tokens:
                self.notes.append(f"The text stops at {option('max_new_tokens', max_new_tokens)}.")


def generate(
    model: Model | Source,
    prompts: str | Iterable[Prompt],
    *,
    max_new_tokens: int = USUAL_NEW_TOKENS,
    temperature: float = 0,
    top_p: float = 1,
    seed: int = 0,
    raw: bool = False,
    chat_template_kwargs: Arguments | None = None,
    exact: bool = False,
    device: str = "cpu",
    threads: int | None = None,
    memory_limit: int | str | None = None,
) -> list[str]:
    """Generate text, and return a list with the new text after each prompt.

    Give all prompts in one call: up to 16 share each step, and each call builds the model anew.

    Args:
        model: A `Model`, or anything that `load` takes.
        prompts: Strings or lists of messages. A model with a chat template reads a string as a user's message.
            A message's parts may have images, as in `{"type": "image", "path": "photo.jpg"}`.
        exact: Round nothing for speed. By default, a model of 16-bit or quantized weights has a 16-bit KV cache, and a
            quantized one also has int8 activations and an 8-bit output head.
    """
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | bytes):
        raise InputError(f"prompts is {prompts!r:.80}. Give a list of strings, or of lists of messages.")
    listed: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
    is_one_chat = bool(listed) and all(isinstance(prompt, Mapping) for prompt in listed)
    sampling, machine = Sampling(temperature, top_p, seed), Machine(device, threads, memory_limit)
    listed = [listed] if is_one_chat else listed
    has_images = any(_images_in(prompt) for prompt in listed if not isinstance(prompt, str))
    generation = Generation(
        model, sampling, None, machine, raw, chat_template_kwargs, exact=exact, has_images=has_images
    )
    texts = generation.texts(listed, max_new_tokens)
    for note in generation.notes:
        warnings.warn(note, stacklevel=2)
    return texts
