"""A model's answers to rows of token ids, as ids and as text."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, cast

from benday.api.trainer import Trainer, parts_of
from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.data.chat.encoding import ChatEncoder
from benday.data.chat.template import ChatTemplate
from benday.data.chat.template_arguments import Arguments, with_arguments
from benday.data.collation.image_tokens import ImageCatalog
from benday.data.processors.text import TextSettings
from benday.data.processors.tokenizer import UNFINISHED
from benday.formats.pretrained import GENERATION_CONFIG
from benday.generation.generator import Generator
from benday.generation.kv_cache import KVCacheRunner
from benday.generation.model_runner import Rows
from benday.generation.prompt_images import PromptImages
from benday.generation.sampling import Sampling
from benday.models.model import Model
from benday.models.modules.dora import fixed_gains
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.origin import origin_of
from benday.models.pretrained.registry import architecture_of
from benday.models.pretrained.tokenizer_reading import tokenizer_settings_in
from benday.models.pretrained.vision import image_input_of
from benday.models.pretrained.with_images import with_images
from benday.runtime.machine import ALL_CORES, Machine
from benday.tasks.config.model_files import settings_beside, tokenizer_files
from benday.tasks.config.processors import longest_text, tuned_columns
from benday.tasks.config.task_config import TaskConfig, earlier_tuning
from benday.tasks.config.vision import new_catalog

GREEDY = Sampling()
START = "decoder_start_token_id"
CONTEXT_TOKENS = 8
MOST_BYTES = 4  # of a character


def generation_settings(model: Model) -> dict[str, Any]:
    """Return the model's generation settings.

    As in transformers, config.json has a say only if there is no file for them.
    """
    origin = origin_of(model)
    read = origin.settings_in if origin else lambda name: settings_beside(model, name)
    config, own = dict(read("config.json")), dict(read(GENERATION_CONFIG))
    config = {**architecture_of(config).defaults, **config} if origin else config
    if not own:
        return config
    has_start = any(own.get(key) is not None for key in (START, "bos_token_id"))
    return own if has_start else own | {START: config.get(START)}


class TextGenerator:
    """Generates a model's answers, and decodes them.

    `tokenizer` is where `text` came from, if not from the model. Its chat template is there too.
    With `raw`, the template is not used. `keeps_cache` is for the turns of one conversation. With `exact`, activations
    and the KV cache stay in float32, whatever the weights are stored in. With `images`, prompts are coded rows.
    """

    def __init__(
        self,
        model: Model,
        text: TextSettings,
        machine: Machine = ALL_CORES,
        tokenizer: PathLike | None = None,
        raw: bool = False,
        template_arguments: Arguments | None = None,
        keeps_cache: bool = False,
        exact: bool = False,
        images: ImageCatalog | None = None,
    ) -> None:
        if images is None and image_input_of(model.pretrained) != "none":
            images = new_catalog(model, text)
        self.images, prompt_images = images, None
        if images:
            model = with_images(model)
            prompt_images = PromptImages(model, images, machine, exact)
        settings = generation_settings(model) | ({START: text.specials["start"]} if "start" in text.specials else {})
        self.generator = Generator(
            model, settings, lambda: longest_text(model), machine, keeps_cache, exact, prompt_images
        )
        self.tokenizer, self._model, self._text = text.loaded, model, text
        self._tokenizer_path, self._template_arguments = tokenizer, template_arguments or {}
        self._encoder: ChatEncoder | None = None
        ends: Sequence[int | None] = self.generator.processors.ends or [text.special("end")]
        self.ends = {token for token in ends if token is not None}
        #: What the template puts around an answer, as text, and the tokens after which an answer is decoded.
        self._opening, self._closing, self._answer_context = "", "", list[int]()

        # A model that was tuned for another task has learned to read its text without the template.
        task = TaskConfig.of(model).name or earlier_tuning(model, None).task
        is_tuned = task is not None or tuned_columns(model, None) is not None
        #: Whether a prompt that is a string is a user's message.
        self.is_chat = not raw and (task == "chat" or (not is_tuned and self.template is not None))
        if self.is_chat:
            self.start_chat()

    @staticmethod
    def of_trainer(trainer: Trainer, text: TextSettings) -> "TextGenerator":
        """Return a generator that reads the trainer's present weights. It is valid until the next step."""
        step, state, _ = parts_of(trainer)
        step.engine.release_arena()
        return TextGenerator(state.live_model(), text, step.machine)

    def follow(self, trainer: Trainer) -> bool:
        """Take up the trainer's present weights, and return whether that was possible without a new generator."""
        if not isinstance(runner := self.generator.runner, KVCacheRunner):
            return False
        step, state, _ = parts_of(trainer)
        step.engine.release_arena()
        weights = {name: state.weight(name) for name in trainer.trainable}
        if state.model.magnitude_names:
            weights |= fixed_gains(cast(ModuleModel, state.live_model()))
        runner.memory.set_weights(weights)
        return True

    @cached_property
    def template(self) -> ChatTemplate | None:
        if self._text.chat:
            return ChatTemplate(**self._text.chat)
        files = tokenizer_files(self._model, self._tokenizer_path)
        return ChatTemplate.among(files, tokenizer_settings_in(files)) if files else None

    def start_chat(self) -> ChatEncoder:
        """Return the encoder of prompts. From now on, answers end and are unwrapped as the chat template has them."""
        if self._encoder:
            return self._encoder
        if not self.template:
            raise InputError("The model's tokenizer has no chat template, which messages need. Give plain text.")
        self._encoder = ChatEncoder(with_arguments(self.template, self._template_arguments), self._text)
        answer_format, tokenizer = self._encoder.format, self.tokenizer
        if answer_format.stop is not None:  # a base model's settings may not list it
            self.ends.add(answer_format.stop)
        if answer_format.header.endswith("\n"):  # at the start of a text, a decoder may drop an indentation's space
            self._answer_context = tokenizer.ids_after("", "\n")
        self._opening = self._decoded(tokenizer.ids_after(answer_format.header, answer_format.opening), ())
        self._closing = answer_format.closing
        return self._encoder

    def ids(self, prompts: Rows, max_new_tokens: int, sampling: Sampling = GREEDY) -> list[list[int]]:
        """Return the new tokens after each prompt, with the end token if generation came to one."""
        answers: list[list[int]] = [[] for _ in prompts]
        for number, token in self.generator.tokens(prompts, max_new_tokens, sampling, self.ends):
            answers[number].append(token)
        return answers

    def texts(self, prompts: Rows, max_new_tokens: int, sampling: Sampling = GREEDY) -> list[str]:
        return list(map(self.text_of, self.ids(prompts, max_new_tokens, sampling)))

    def text_of(self, answer: Sequence[int], continued: Sequence[int] = ()) -> str:
        """Return the text of an answer, or of the tokens that follow the plain prompt `continued`."""
        has_ended = bool(answer) and answer[-1] in self.ends
        text = self._decoded(list(answer[:-1] if has_ended else answer), continued)
        if continued:
            return text
        text = text.removeprefix(self._opening)
        return text.removesuffix(self._closing) if has_ended else text

    def _decoded(self, tokens: list[int], continued: Sequence[int]) -> str:
        """Decode the tokens.

        Some tokenizers drop the space at the start of a text, so the end of a prompt that is `continued` is decoded
        with them.
        """
        context = list(continued[-CONTEXT_TOKENS:]) or self._answer_context
        while (before := self.tokenizer.text_of(context)).startswith(UNFINISHED):  # it was cut inside a character
            context = context[1:]
        # In some decoders an unfinished character corrupts the bytes before it too, so its tokens are left out.
        wholes = (
            self.tokenizer.text_of(context + tokens[: len(tokens) - n])
            for n in range(min(len(tokens), MOST_BYTES - 1) + 1)
        )
        whole = next((whole for whole in wholes if not whole.endswith(UNFINISHED)), None)
        whole = self.tokenizer.text_of(context + tokens).rstrip(UNFINISHED) if whole is None else whole
        return whole[len(before) :] if whole.startswith(before) else self.tokenizer.text_of(tokens).rstrip(UNFINISHED)

    def pieces(self, answer: Iterator[int], continued: Sequence[int] = ()) -> Iterator[str]:
        """Yield the text of an answer as it grows, in whole characters."""
        tokens, shown = [], ""
        for token in answer:
            tokens.append(token)
            text = self.text_of(tokens, continued)
            if not continued:  # hold back what may still turn out to be the template's opening or closing
                text = "" if self._opening.startswith(text) else text[: max(len(text) - len(self._closing), 0)]
            text = text.rstrip(" ")  # a decoder may take a space back before punctuation
            if len(text) > len(shown) and text.startswith(shown):
                yield text[len(shown) :]
                shown = text
        text = self.text_of(tokens, continued)
        differences = (place for place, pair in enumerate(zip(text, shown, strict=False)) if pair[0] != pair[1])
        yield text[next(differences, len(shown)) :]
