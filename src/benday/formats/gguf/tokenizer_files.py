"""From a GGUF file's vocabulary to transformers' files for a tokenizer that gives the same ids as llama.cpp."""

import json
import re
from collections.abc import Mapping
from typing import Any

from benday.base.errors import ModelError
from benday.formats.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, pre_tokenizer_named
from benday.formats.gguf.vocabulary import END_SPELLINGS, TokenType
from benday.formats.pretrained import MORE_TEMPLATES, TEMPLATE_FILES, TOKENIZER_CONFIG
from benday.formats.sentencepiece_models import PREPEND_SPACE, REPLACE_SPACES, decoder_of_pieces, merges_by_score
from benday.formats.settings_files import json_bytes

PREFIX, TEMPLATE_KEY = "tokenizer.ggml.", "tokenizer.chat_template"
#: The file's key for each of transformers' special tokens.
SPECIAL_KEYS = {"bos": "bos_token_id", "eos": "eos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
#: The ids that llama.cpp assumes for SentencePiece where the file gives none.
SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
#: Jinja drops the line break after a tag, so the template that follows is read as if it stood alone.
START_OF_TEMPLATE = "{% if bos_token %}{{ bos_token }}{% endif %}\n"
FOLLOWED_SETTINGS = (
    *("model", "pre", "tokens", "token_type", "scores", "merges", "add_bos_token", "add_eos_token", "add_space_prefix"),
    *("eos_token_ids", "suppress_tokens"),
)
#: These change none of a decoder's tokens in llama.cpp. Any setting that is in neither list must be off.
IDLE_SETTINGS = ("add_sep_token", "token_type_count", "clean_spaces", "normalizer.nfc")
IDLE_IN_SENTENCEPIECE = ("metaspace.prepend_scheme",)
#: llama.cpp drops the spaces after each special token of a model with such a name.
STRIPPING_NAMES = re.compile("phi-?3", re.IGNORECASE)


def _refusal(subject: str) -> ModelError:
    return ModelError(
        f"The GGUF file has {subject}, so Benday cannot tell that it would split text as llama.cpp does. Use a file "
        "from a recent converter, or load the model's safetensors."
    )


class FileVocabulary:
    """The tokenizer in a GGUF file's metadata: byte-level BPE or SentencePiece."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self._settings = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
        self._is_gemma4 = self._settings.get("model") == "gemma4"  # which has SentencePiece's tokens, and merges
        self._is_sentencepiece = self._settings.get("model") == "llama" or self._is_gemma4
        if self._is_gemma4:
            self._settings |= {"add_bos_token": True, "add_space_prefix": False}  # whatever the file says
        self._refuse_unknown_settings()

        spellings = self._settings["tokens"]
        types = self._settings.get("token_type") or [TokenType.NORMAL] * len(spellings)
        size = len(spellings)
        while types[size - 1] == TokenType.UNUSED:  # these only fill the vocabulary up to the size of the embedding
            size -= 1
        self._types: list[int] = types[:size]
        self._tokens: list[str] = [spelling or f"[EMPTY_{number}]" for number, spelling in enumerate(spellings[:size])]
        self._ids = {token: number for number, token in enumerate(self._tokens)}
        if len(self._ids) < size:
            raise _refusal("two tokens with the same spelling")
        ends = set(END_SPELLINGS) - ({"</s>"} if "<|tool_response>" in self._ids else set())  # a tag of HTML in Gemma 4
        for token in self._ids.keys() & ends:  # llama.cpp makes these special, whatever the file says
            if self._types[self._ids[token]] != TokenType.UNKNOWN:
                self._types[self._ids[token]] = TokenType.CONTROL

    def _refuse_unknown_settings(self) -> None:
        if self._settings.get("model") not in ("gpt2", "llama", "gemma4"):
            raise _refusal(f"the tokenizer {self._settings.get('model')!r}")
        known = {*FOLLOWED_SETTINGS, *IDLE_SETTINGS, *(IDLE_IN_SENTENCEPIECE if self._is_sentencepiece else ())}
        for key, value in self._settings.items():
            if value and key not in known and not key.endswith("_token_id"):
                raise _refusal(f"{PREFIX}{key} = {value!r:.100}")
        if STRIPPING_NAMES.search(self._metadata.get("general.name", "")):
            raise _refusal("Phi-3's tokenizer")

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def special_ids(self) -> dict[str, int]:
        """The ids of those of "bos", "eos", "unk" and "pad" that it has."""
        assumed = SENTENCEPIECE_IDS if self._is_sentencepiece else {}
        ids = {role: self._settings.get(key, assumed.get(role)) for role, key in SPECIAL_KEYS.items()}
        return {role: number for role, number in ids.items() if isinstance(number, int) and 0 <= number < len(self)}

    def generation_config(self) -> dict[str, Any]:
        """Return a generation_config.json that stops where llama.cpp does."""
        config: dict[str, Any] = {f"{role}_token_id": self.special_ids.get(role) for role in ("bos", "pad")}
        named = [self.special_ids.get("eos"), *map(self._settings.get, ("eot_token_id", "eom_token_id"))]
        # A base model has the tokens that end a turn too. Listing one here would say that it has learned to write it.
        template = self._metadata.get(TEMPLATE_KEY, "")
        in_use = (token for token in END_SPELLINGS if token in END_OF_TEXT or token in template)
        spelled = [self._ids[token] for token in in_use if token in self._ids]
        ends = dict.fromkeys([*named, *self._settings.get("eos_token_ids", ()), *spelled])
        config["eos_token_id"] = [number for number in ends if number in range(len(self))]
        config["suppress_tokens"] = self._settings.get("suppress_tokens")
        return {key: value for key, value in config.items() if value not in (None, [])}

    def files(self, context_length: int) -> dict[str, bytes]:
        """Return tokenizer.json, tokenizer_config.json and any chat templates."""
        settings: dict[str, Any] = {f"{role}_token": self._tokens[number] for role, number in self.special_ids.items()}
        settings |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_max_length": context_length,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        files = {"tokenizer.json": json.dumps(self._description(), ensure_ascii=False).encode()}
        files[TOKENIZER_CONFIG] = json_bytes(settings)
        for key, template in self._metadata.items():
            prefix, _, name = key.rpartition(".")
            if key == TEMPLATE_KEY:
                files[TEMPLATE_FILES[0]] = self._with_start(template).encode()
            elif prefix == TEMPLATE_KEY and name.isidentifier():
                files[f"{MORE_TEMPLATES}/{name}.jinja"] = self._with_start(template).encode()
        return files

    def _with_start(self, template: str) -> str:
        """Return a template that writes the start token, if llama.cpp puts that before every chat."""
        if not (start := self._added_start()) or "bos_token" in template or start in template:
            return template
        return START_OF_TEMPLATE + template

    def _added_start(self) -> str | None:
        """Return the token that llama.cpp puts before each prompt, if any."""
        is_usual = self._is_sentencepiece or self._pre_tokenizer().adds_bos
        return self._tokens[self.special_ids["bos"]] if self._settings.get("add_bos_token", is_usual) else None

    def _description(self) -> dict[str, Any]:
        """Return the contents of tokenizer.json."""
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        added_tokens = [
            {"id": number, "content": self._tokens[number], **flags, "special": token_type != TokenType.USER_DEFINED}
            for number, token_type in enumerate(self._types)
            if token_type in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
        parts = self._sentencepiece() if self._is_sentencepiece else self._byte_level()
        return {"version": "1.0", "added_tokens": added_tokens, **parts}

    def _pre_tokenizer(self) -> PreTokenizer:
        name = self._settings.get("pre")
        pre_tokenizer = pre_tokenizer_named(name) if name else None
        if not pre_tokenizer:
            known = ", ".join(PRE_TOKENIZERS)
            raise _refusal(f"the pre-tokenizer {name!r}, which is none of {known}" if name else "no pre-tokenizer")
        return pre_tokenizer

    def _byte_level(self) -> dict[str, Any]:
        pre_tokenizer = self._pre_tokenizer()
        if self._settings.get("add_space_prefix"):
            raise _refusal(f"{PREFIX}add_space_prefix = True")
        return {
            "normalizer": None,
            "pre_tokenizer": pre_tokenizer.description(),
            "post_processor": self._post_processor(),
            "decoder": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False},
            "model": {
                "type": "BPE",
                "ignore_merges": pre_tokenizer.ignores_merges,
                "vocab": self._ids,
                "merges": self._listed_merges(),
            },
        }

    def _sentencepiece(self) -> dict[str, Any]:
        adds_space = self._settings.get("add_space_prefix", True)
        with_space = {"type": "Sequence", "normalizers": [PREPEND_SPACE, REPLACE_SPACES]}
        unknown = self._tokens[self.special_ids["unk"]] if "unk" in self.special_ids else None
        model = {"type": "BPE", "unk_token": unknown, "fuse_unk": True, "byte_fallback": True, "vocab": self._ids}
        return {
            "normalizer": with_space if adds_space else REPLACE_SPACES,
            "pre_tokenizer": None,
            "post_processor": self._post_processor(),
            "decoder": decoder_of_pieces(adds_space),
            "model": model | {"merges": self._listed_merges() if self._is_gemma4 else self._merges_by_score()},
        }

    def _listed_merges(self) -> list[list[str]]:
        return [merge.split(" ", 1) for merge in self._settings["merges"]]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        pieces = zip(self._tokens, self._types, self._settings["scores"][: len(self)], strict=True)
        return merges_by_score({token: score for token, type, score in pieces if type == TokenType.NORMAL})

    def _post_processor(self) -> dict[str, Any] | None:
        """Return the step that puts start and end tokens around a text."""
        before = [start] if (start := self._added_start()) else []
        after = [self._tokens[self.special_ids["eos"]]] if self._settings.get("add_eos_token") else []
        if not before and not after:
            return None

        def framed(text: str, type_id: int) -> list[dict[str, Any]]:
            first, last = (
                [{"SpecialToken": {"id": token, "type_id": type_id}} for token in side] for side in (before, after)
            )
            return [*first, {"Sequence": {"id": text, "type_id": type_id}}, *last]

        specials = {token: {"id": token, "ids": [self._ids[token]], "tokens": [token]} for token in (*before, *after)}
        return {
            "type": "TemplateProcessing",
            "single": framed("A", 0),
            "pair": [*framed("A", 0), *framed("B", 1)],
            "special_tokens": specials,
        }
