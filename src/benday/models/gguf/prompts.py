"""All that decides which tokens llama.cpp gives a model, and at which it stops."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from benday.base.errors import InputError, ModelError
from benday.data.chat.answer_format import answer_format
from benday.data.chat.template import ASSISTANT, ChatTemplate
from benday.data.processors.text import TextSettings
from benday.formats.gguf.vocabulary import END_SPELLINGS, TokenType, unlike_tokenizer, vocabulary_metadata
from benday.formats.pretrained import GENERATION_CONFIG, Pretrained
from benday.models.pretrained.registry import architecture_of, trusting
from benday.models.pretrained.tokenizer_reading import tokenizer_in, tokenizer_settings_in

TRIAL_CHAT = [{"role": role, "content": "Some words."} for role in ("user", ASSISTANT, "user")]
#: The file's keys for the tokens that end an answer, beside the tokenizer's own end token.
FURTHER_ENDS = ("eot_token_id", "eom_token_id")


@dataclass
class Prompts:
    """A pretrained model's tokenizer, chat template and generation settings, in llama.cpp's terms."""

    source: Pretrained

    def __post_init__(self) -> None:
        tokenizer_json, own = (
            tokenizer_in(self.source.files, self.source.config),
            tokenizer_settings_in(self.source.files),
        )
        text = TextSettings(tokenizer_json, max_length=1)
        self.tokenizer, self._tokenizer_json = text.loaded, tokenizer_json
        self._own_end = text.following(own, self.source.config).special("end")
        self.template = ChatTemplate.among(self.source.files, own)
        self._named_tokens = {key: _spelling(value) for key, value in own.items() if key.endswith("_token")}
        config = {**architecture_of(self.source.config).defaults, **self.source.config}
        #: As in transformers, config.json has a say only if there is no file for them.
        self.generation: dict[str, Any] = self.source.settings_in(GENERATION_CONFIG) or config
        self._size: int = config["vocab_size"]

    @cached_property
    def chat(self) -> str | None:
        """A conversation as the model gets it. None if it has no template, or was tuned to continue plain text."""
        if not self.template or self.source.processor_config.get("task") not in (None, "chat"):
            return None
        try:
            return self.template.render(TRIAL_CHAT, awaits_answer=True)
        except InputError:  # it takes only one question
            return self.template.render(TRIAL_CHAT[:1], awaits_answer=True)

    def _id_of(self, name: str) -> int | None:
        """Return the id of the token that the tokenizer's settings give as, say, "bos_token"."""
        spelling = self._named_tokens.get(name)
        token = self.tokenizer.id_of(spelling) if spelling else None
        return token if token is not None and token < self._size else None

    @cached_property
    def added_start(self) -> int | None:
        """The token that llama.cpp is to put before each prompt. It first takes that off a chat which spells it."""
        frame = self.tokenizer.frame
        if self.chat is not None:  # whose template writes all of its special tokens
            is_spelled = len(frame.before) == 1 and self.chat.startswith(self.tokenizer.spelled(frame.before[0]))
            return frame.before[0] if is_spelled else None
        if len(frame.before) > 1 or frame.after not in ([], self.ends[:1]):
            raise unlike_tokenizer("puts further tokens around a text than one start token and its end token")
        return frame.before[0] if frame.before else None

    @cached_property
    def ends(self) -> list[int]:
        """The tokens at which generation stops, with the tokenizer's own end token first."""
        listed = self.generation.get("eos_token_id")
        named = [self._own_end, *(listed if isinstance(listed, list) else [listed])]
        if self.template and self.chat is not None:
            named.append(answer_format(self.template, self.tokenizer, None).stop)
        ends = list(dict.fromkeys(token for token in named if isinstance(token, int) and 0 <= token < self._size))
        if not ends:
            raise ModelError(
                "The model has no end token, at which llama.cpp could stop. Set eos_token_id in its config."
            )
        return ends

    def _special_ids(self) -> dict[str, int]:
        """Return the ids by their keys. llama.cpp has a default for the start token that fits few vocabularies."""
        end, *further = self.ends
        starts = (self.added_start, self._id_of("bos_token"), end)
        ids = {"bos_token_id": next(token for token in starts if token is not None), "eos_token_id": end}
        for key, name in (("unknown_token_id", "unk_token"), ("padding_token_id", "pad_token")):
            if (token := self._id_of(name)) is not None:
                ids[key] = token
        unknown = [token for token in further if self.tokenizer.spelled(token) not in END_SPELLINGS]
        if len(unknown) > len(FURTHER_ENDS):
            raise ModelError(
                f"The model stops at {len(self.ends)} tokens, and a GGUF file has room for three. Shorten eos_token_id "
                f"in its {GENERATION_CONFIG}."
            )
        return ids | dict(zip(FURTHER_ENDS, dict.fromkeys([*unknown, *further]), strict=False))

    def _template_source(self, template: ChatTemplate, ids: dict[str, int]) -> str:
        """Return the template, which now sets those of its special tokens that llama.cpp would not give it."""
        supplied = {name: self.tokenizer.spelled(ids[f"{name}_id"]) for name in ("bos_token", "eos_token")}
        source = template.source
        for name, value in (dict.fromkeys(supplied, "") | template.tokens).items():
            assignment = f"{{% set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n"
            if value != supplied.get(name) and re.search(rf"\b{name}\b", source) and f"{{% set {name} = " not in source:
                source = assignment + source
        return source

    def metadata(self) -> dict[str, Any]:
        """Return the file's tokenizer entries, or refuse a tokenizer that llama.cpp would not follow."""
        with trusting("tokenizer.json"):
            parts = json.loads(self._tokenizer_json)
            metadata = vocabulary_metadata(parts, self.tokenizer.added_tokens, self._size, self.chat)
        types = metadata["tokenizer.ggml.token_type"]
        for token in self.ends:
            if types[token] == TokenType.USER_DEFINED:  # which llama.cpp would print at the end of each answer
                types[token] = int(TokenType.CONTROL)
        ids = self._special_ids()
        settings = {
            "eos_token_ids": self.ends,  # Ollama's own engine reads these
            "add_bos_token": self.added_start is not None,
            "add_eos_token": self.chat is None and bool(self.tokenizer.frame.after),
        }
        metadata |= {f"tokenizer.ggml.{key}": value for key, value in (ids | settings).items()}
        if self.template:
            metadata["tokenizer.chat_template"] = self._template_source(self.template, ids)
        return metadata


def _spelling(token: Any) -> str | None:
    """Return the text of a token in a tokenizer's settings, which may be an object with its flags."""
    spelling = token.get("content") if isinstance(token, dict) else token
    return spelling if isinstance(spelling, str) else None
