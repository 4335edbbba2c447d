"""The tasks other than chat read a file's texts exactly too, and long ones cheaply."""

from pathlib import Path

import pytest

import benday as bd
from benday.data.processors.tokenizer import Tokenizer
from support import text_models
from support.byte_model import byte_model, rows_of, spelled
from support.sample_files import lines

CODE = "    return 1\n"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("text", [CODE, '[{"role": "user", "content": "a"}]'])
def test_lm_learns_a_json_string_as_it_is(text):
    job = bd.prepare(byte_model(), lines([{"text": text}]), task="lm")
    assert rows_of(job) == [f"«{{s}} {text.removeprefix(' ')}{{/s}}»"]  # this tokenizer starts each text with a space


def test_a_text_keeps_its_white_space_and_its_label_does_not():
    job = bd.prepare(
        byte_model(), lines([{"text": CODE, "label": " a\n"}, {"text": CODE, "label": "b"}]), task="classify"
    )
    assert job.labels == ["a", "b"]
    assert spelled(next(job.batches(1))["input_ids"][0]) == "{s}" + CODE


def test_lm_does_not_repeat_the_tokens_that_a_text_spells():
    assert rows_of(bd.prepare(byte_model(), lines([{"text": "<s>a</s>"}]), task="lm")) == ["«{s}a{/s}»"]
    Path("a.txt").write_text("<s>a</s><s>b</s>")
    assert rows_of(bd.prepare("m", "a.txt", task="lm", max_length=4)) == ["«{s}a{/s}»", "«{s}b{/s}»"]


def test_seq2seq_does_not_repeat_the_tokens_that_a_text_spells():
    model = text_models.checkpoint("T5ForConditionalGeneration", decoder_start_token_id=4)
    job = bd.prepare(model, lines([{"source": "the [SEP]", "target": "[CLS] fun [SEP]"}]), task="seq2seq")
    batch = next(job.batches(1))
    assert text_models.spelled(batch["input_ids"][0]) == "[CLS] the [SEP]"
    assert text_models.spelled(batch["labels"][0]) == "[CLS] fun [SEP]"


def test_a_long_running_text_gains_no_spaces():
    text = "abcdefghi\n" * 4100
    Path("a.txt").write_text(text)
    job = bd.prepare(byte_model(), "a.txt", task="lm", max_length=2048, validation=0)
    assert "".join(rows_of(job)).count(" ") == 1


@pytest.mark.parametrize(("second_words", "first_kept"), [(1, 6), (30_000, 4), (50_000, 3)])
def test_a_long_pair_is_never_tokenized_at_once(second_words, first_kept, monkeypatch):
    encode, lengths = Tokenizer._encoded, []

    def recording(self, texts, *arguments, **options):
        lengths.extend(map(len, texts))
        return encode(self, texts, *arguments, **options)

    monkeypatch.setattr(Tokenizer, "_encoded", recording)
    rows = [{"text": "the " * 40_000, "text_pair": "fun " * second_words, "label": label} for label in "ab"]
    model = text_models.checkpoint("BertForMaskedLM")
    ids = next(bd.prepare(model, lines(rows), task="classify", max_length=7).batches(1))["input_ids"][0]
    assert text_models.spelled(ids).split() == ["the"] * first_kept + ["fun"] * (7 - first_kept)
    assert max(lengths) < 30_000
