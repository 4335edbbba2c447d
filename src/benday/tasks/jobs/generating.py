"""Writing text after a user's prompts."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.base.options import option
from benday.data.chat.messages import content_text
from benday.data.chat.template import Message
from benday.formats.onnx.reading import Source
from benday.generation.sampling import Sampling
from benday.models.loading import load
from benday.models.model import Model
from benday.runtime.machine import Machine
from benday.tasks.config.processors import text_settings
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.jobs.text_generator import TextGenerator

USUAL_NEW_TOKENS = 256
Prompt = str | Sequence[Message]


class _Encoded(NamedTuple):
    ids: list[int]
    continued: list[int]  # the same, if the answer goes on with the prompt's own text


def _with_plain_content(message: Message) -> Message:
    """Join a content's parts, which most templates would print as a Python list."""
    text = content_text(message["content"])
    if text is None and not message.get("tool_calls"):
        raise InputError(f"A message's content is {message['content']!r:.80}. Give a string, or parts that are text.")
    return {**message, "content": text or ""}


class Generation:
    """Generates text for users' prompts, with one model and one way of sampling."""

    def __init__(
        self, model: Model | Source, sampling: Sampling, tokenizer: PathLike | None, machine: Machine, raw: bool = False
    ) -> None:
        model = model if isinstance(model, Model) else load(model)
        text = text_settings(model, TaskConfig.of(model).text, tokenizer, None, USUAL_NEW_TOKENS)
        self._generator = TextGenerator(model, text, machine, tokenizer=tokenizer, raw=raw)
        self._text, self._sampling, self._raw = text, sampling, raw
        self.notes = self._generator.generator.processors.notes(samples=sampling.temperature > 0)
        self.notes += model.inference_warnings

    def _encoded(self, prompt: Prompt) -> _Encoded:
        text_generator, tokenizer = self._generator, self._generator.tokenizer
        if isinstance(prompt, str) and not text_generator.is_chat:
            ids = [*tokenizer.frame.before, *self._text.unframed(tokenizer.ids_of([prompt])[0]), *tokenizer.frame.after]
            begin = text_generator.generator.processors.begin
            ids = ids or ([] if begin is None else [begin])
            return _Encoded(ids, [] if text_generator.generator.runner.has_encoder else ids)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        is_list = isinstance(messages, Sequence) and len(messages) > 0
        if not is_list or not all(
            isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in messages
        ):
            raise InputError(
                f"A prompt is {prompt!r:.80}. Give a string, or a list of messages that each have a role and content."
            )
        if self._raw:
            raise InputError("A list of messages needs the chat template, which raw turns off. Give a string.")
        return _Encoded(text_generator.start_chat().prompt_ids(list(map(_with_plain_content, messages))), [])

    def _note_lack_of_positions(self, count: int) -> None:
        longest = self._generator.generator.runner.longest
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

        def tokens() -> Iterator[int]:
            for _, token in text_generator.generator.tokens(
                [row.ids], max_new_tokens, self._sampling, text_generator.ends
            ):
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
    device: str = "cpu",
    threads: int | None = None,
) -> list[str]:
    """Return the new text after each prompt, which is a string or a list of messages. A temperature of 0 is greedy.

    A model with a chat template reads a string as a user's message. With `raw`, it continues the string as it is.
    """
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | bytes):
        raise InputError(f"prompts is {prompts!r:.80}. Give a list of strings, or of lists of messages.")
    listed: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
    is_one_chat = bool(listed) and all(isinstance(prompt, Mapping) for prompt in listed)
    generation = Generation(model, Sampling(temperature, top_p, seed), None, Machine(device, threads), raw)
    texts = generation.texts([listed] if is_one_chat else listed, max_new_tokens)
    for note in generation.notes:
        warnings.warn(note, stacklevel=2)
    return texts
