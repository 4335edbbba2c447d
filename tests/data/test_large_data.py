"""Data that is spilled to disk, tokenized in other processes or taken from the cache gives the same job."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.data.caching import token_cache
from benday.data.collation.dataset import Dataset
from benday.data.collation.ragged import RaggedRows
from benday.data.finding.source import DataSource
from benday.data.processors.text import TextSettings
from benday.ir.arrays import digest_of_arrays
from support.helpers import command
from support.text_models import WORDS, reviews, save_tokenizer, transformer, write_tokenizer

TEMPLATE = (
    "{% for message in messages %}{{ message.content }} {{ '[SEP]' if message.role == 'assistant' }} {% endfor %}"
)
REVIEWS = reviews(300)
ROWS = {
    None: [{"text": text, "label": label} for text, label in REVIEWS],
    "multi-label": [{"text": text, "label": [label, text[0]]} for text, label in REVIEWS],
    "regress": [{"text": text, "label": len(text) / 3} for text, _ in REVIEWS],
    "tag": [
        {"tokens": text.split(), "tags": [(word[0] < "f" and "B-X") or "O" for word in text.split()]}
        for text, _ in REVIEWS
    ],
    "embed": [{"anchor": text, "positive": text[::-1]} for text, _ in REVIEWS],
    "lm": [{"text": text} for text, _ in REVIEWS],
    "chat": [{"prompt": text, "completion": "fun " * (len(text) % 3 + 1)} for text, _ in REVIEWS],
}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for module in ("data.caching.scratch", "base.file_cache"):
        monkeypatch.setattr(f"benday.{module}.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr("benday.tasks.reading.cached.source_digest", lambda: "this version")
    save_tokenizer("tokenizer.json")
    Path("tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "[SEP]"}))


@pytest.fixture
def all_is_large(monkeypatch):
    """Return a function after which any data counts as large. It returns a list that grows with each table read."""

    def start():
        for module in ("caching.scratch", "collation.ragged"):
            monkeypatch.setattr(f"benday.data.{module}.MOST_BYTES_IN_MEMORY", 1)
        monkeypatch.setattr("benday.data.collation.ragged.IDS_PER_WRITE", 50)
        monkeypatch.setattr("benday.tasks.reading.cached.FEWEST_CACHED_BYTES", 0)
        read, table = [], DataSource.table
        monkeypatch.setattr(DataSource, "table", lambda self, options: read.append(self) or table(self, options))
        return read

    return start


def write(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def outcome(task, data="rows.jsonl", **options):
    """All that a job has taken from its data."""
    model = transformer(causal=task in ("lm", "chat"))
    job = bd.prepare(model, data, task=task, tokenizer="tokenizer.json", **{"max_length": 12} | options)
    batches = [batch for side in (False, True) for batch in job.batches(64, held_out=side)]
    arrays = [{key: array.tolist() for key, array in batch.items()} for batch in batches]
    return arrays, job.notes, dict(job.model.metadata), job._setup.training.digest()


def entries():
    return sorted(Path("cache/data").glob("*.tokens"))


@pytest.mark.parametrize("task", ROWS)
def test_the_job_is_the_same_from_memory_from_disk_and_from_the_cache(task, all_is_large):
    validation = write(ROWS[task], "other.jsonl")
    expected = outcome(task, write(ROWS[task]), validation=validation)
    assert not entries()
    read = all_is_large()
    assert outcome(task, validation=validation) == expected
    assert outcome(task, validation=validation) == expected
    assert (len(read), len(entries())) == (2, 2)


def change_a_word():
    stat = (path := Path("rows.jsonl")).stat()
    path.write_text(path.read_text().replace("fun", "was"))
    assert path.stat().st_size == stat.st_size


@pytest.mark.parametrize(
    "change",
    [
        change_a_word,
        lambda: {"max_length": 9},
        lambda: {"text": "completion", "label": "prompt"},
        lambda: {"chat_template_kwargs": {"opening": "very"}},
        lambda: write_tokenizer("tokenizer.json", [*WORDS[:5], *WORDS[:4:-1]], WORDS[:5], "[UNK]", "[CLS] $A [SEP]"),
        lambda: Path("chat_template.jinja").write_text("was " + TEMPLATE) and None,
    ],
)
def test_whatever_changes_the_tokens_is_a_miss(change, all_is_large):
    Path("chat_template.jinja").write_text("{{ opening }} " + TEMPLATE)
    all_is_large()
    before = outcome("chat", write(ROWS["chat"]))
    options = change() or {}
    assert outcome("chat", **options)[0] != before[0]


def test_another_seed_is_a_hit_and_a_damaged_entry_a_miss(all_is_large):
    expected = outcome("lm", write(ROWS["lm"]), seed=1)
    read = all_is_large()
    outcome("lm")
    assert (outcome("lm", seed=1), len(read)) == (expected, 1)
    (entry,) = entries()
    for damaged in (b"", b"\1" + entry.read_bytes()[1:], entry.read_bytes()[:-9]):
        entry.unlink(), entry.write_bytes(damaged)
        assert outcome("lm", seed=1) == expected
    assert len(read) == 4


def test_the_cache_keeps_to_its_limit_and_can_be_cleared(all_is_large, monkeypatch):
    all_is_large()
    outcome("lm", write(ROWS["lm"]))
    (first,) = entries()
    monkeypatch.setenv("BENDAY_DATA_CACHE_LIMIT", str(first.stat().st_size * 3 // 2))
    outcome("lm", max_length=11)
    assert len(entries()) == 1 and entries() != [first]
    assert json.loads(command("cache", "--json").stdout)["data_bytes"] == token_cache.CACHE.size() > 0
    monkeypatch.setenv("BENDAY_CACHE_DIR", "kernels")
    assert (command("cache", "--clear").returncode, entries()) == (0, [])


def test_workers_give_the_same_rows_and_name_a_bad_one(monkeypatch):
    expected = outcome("chat", write(ROWS["chat"]))
    monkeypatch.setattr("benday.tasks.reading.chat_tokens.FEWEST_ROWS_FOR_WORKERS", 0)
    monkeypatch.setattr("benday.data.processors.workers.usable_cores", lambda: 2)
    assert outcome("chat") == expected
    with pytest.raises(bd.InputError, match=r"line 2 of 'more.jsonl'.* 'completion' is empty"):
        outcome("chat", ["rows.jsonl", write([ROWS["chat"][0], {"prompt": "the"}], "more.jsonl")])


@pytest.mark.parametrize("chosen", [slice(None), slice(None, None, 7), slice(None, None, -1)])
def test_the_digest_of_rows_is_that_of_their_arrays(chosen, all_is_large):
    """Stored training checkpoints identify their data by it."""
    all_is_large()
    rows = [np.arange(number % 5, dtype=np.int32) * number for number in range(700)]
    assert Dataset("", {"rows": RaggedRows.of(rows)[chosen]}).digest() == digest_of_arrays(rows[chosen])


@pytest.mark.parametrize("piece", [1, 33, 10_000])
def test_a_running_text_gives_the_same_blocks_in_pieces_of_any_size(piece, monkeypatch):
    monkeypatch.setattr("benday.data.processors.text.PASSAGE", 50)
    words = np.random.default_rng(0).choice(WORDS[5:], 1001)
    text, settings = " ".join(words), TextSettings(Path("tokenizer.json").read_text(), 12)
    blocks = settings.blocks(text[start : start + piece] for start in range(0, len(text), piece))
    ids = list(map(WORDS.index, words))
    assert [block.tolist() for block in blocks] == [[2, *ids[start : start + 10], 3] for start in range(0, 1000, 10)]
