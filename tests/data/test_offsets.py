"""The characters that each token stands for, under each kind of tokenizer."""

import json
from pathlib import Path

import pytest

from benday.data.processors.offsets import OffsetFinder
from benday.data.processors.tokenizer import Tokenizer
from benday.formats.vocabularies import tokenizer_from
from support.decoders import write_decoder


def spans_of(description, text):
    tokenizer = Tokenizer(description)
    return [text[start:end] for start, end in OffsetFinder(tokenizer)(text, tokenizer.ids_of([text])[0])]


@pytest.mark.parametrize(
    ("text", "spans"),
    [
        ("  Cafe\u0301s,\n\tCAFÉ", ["Cafe\u0301", "s", ",", "CAFÉ"]),
        ("a zebra a", ["a", "zebra", "a"]),
        ("yak , [SEP] a\u200b yak", ["yak", ",", "[SEP]", "a", "yak"]),
    ],
)
def test_word_pieces_keep_case_accents_and_unknown_words(text, spans):
    vocabulary = "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cafe", "##s", ","])
    assert spans_of(tokenizer_from({"vocab.txt": vocabulary.encode()}, {}, "bert"), text) == spans


def test_each_byte_of_a_character_stands_for_all_of_it(tmp_path):
    description = Path(write_decoder(tmp_path / "m"), "tokenizer.json").read_text()
    assert "ByteLevel" in json.dumps(json.loads(description)["decoder"])
    assert [span for span in spans_of(description, "北 京") if span] == [*"北北北京京京"]
