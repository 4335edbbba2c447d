"""A model with only a SentencePiece file gets the tokens that the sentencepiece library gives."""

import json
from pathlib import Path

import pytest
import sentencepiece

import benday as bd
from benday.data.processors.text import TextSettings
from benday.models.pretrained.tokenizer_reading import tokenizer_in
from support.checkpoints import write_recorded
from support.sample_files import write_csv
from support.text_models import reviews

TEXTS = [text for text, _ in reviews(60)]
AS_IT_IS = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "vocab_size": 320}
AS_IT_IS |= {"remove_extra_whitespaces": False}
OF_DEBERTA = {"bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]", "pad_piece": "[PAD]", "pad_id": 3}
OF_GEMMA = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3, "add_dummy_prefix": False}
OF_GEMMA |= {"user_defined_symbols": ["\n\n"]}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(path, texts=TEXTS, **settings):
    settings = {"vocab_size": 40, "hard_vocab_limit": False, "minloglevel": 2} | settings
    with Path(path).open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=file, **settings)
    return sentencepiece.SentencePieceProcessor(str(path))


@pytest.mark.parametrize(
    ("model_type", "file", "settings", "framed"),
    [
        ("mt5", "spiece.model", {"pad_id": 3}, lambda ids: [*ids, 2]),
        ("xlm-roberta", "sentencepiece.bpe.model", {}, lambda ids: [0, *(n + 1 if n else 3 for n in ids), 2]),
        ("deberta-v2", "spm.model", OF_DEBERTA, lambda ids: [1, *ids, 2]),
        ("mistral", "tokenizer.model", AS_IT_IS, lambda ids: [1, *ids]),
        ("gemma3_text", "tokenizer.model", AS_IT_IS | OF_GEMMA, lambda ids: [1, *ids]),
    ],
)
def test_the_ids_are_the_librarys(model_type, file, settings, framed):
    library = trained(file, **settings)
    files = {file: Path(file).read_bytes(), "tokenizer_config.json": b'{"add_bos_token": true}'}
    own = TextSettings(tokenizer_in(files, {"model_type": model_type}), 100)
    texts = [*TEXTS[:5], "the  \uff46ilm\twas\n\ngreat 日本 ", ""]
    rows = [row.tolist() for row in own.rows(texts)[0]]
    assert rows == [framed(library.encode(text)) for text in texts]
    assert own.loaded.text_of(rows[0]) == texts[0]


def test_the_sentinels_of_t5_count_down_from_the_end():
    size = len(trained("spiece.model", pad_id=3))
    files = {"spiece.model": Path("spiece.model").read_bytes(), "tokenizer_config.json": b'{"extra_ids": 2}'}
    own = TextSettings(tokenizer_in(files, {"model_type": "t5"}), 100)
    assert own.ids_of(["<extra_id_0><extra_id_1>"]) == [[size + 1, size]]


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_another_file_under_that_name_is_refused(content):
    with pytest.raises(bd.InputError, match="SentencePiece"):
        tokenizer_in({"spiece.model": content}, {"model_type": "t5"})


@pytest.mark.slow
@pytest.mark.parametrize("format", ["transformers", "onnx"])
def test_marian_splits_sources_and_targets_each_with_its_own_model(format):
    write_recorded("m", "MarianMTModel", pad_token_id=1, eos_token_id=0, decoder_start_token_id=1)
    source = trained("m/source.spm", ["abab abc abab c"] * 9, vocab_size=9)
    target = trained("m/target.spm", ["baba bac baba ca"] * 9, vocab_size=9)
    pieces = {model.id_to_piece(number) for model in (source, target) for number in range(3, len(model))}
    ids = {token: number for number, token in enumerate(["</s>", "<pad>", "<unk>", ">>x<<", *sorted(pieces)])}
    Path("m/vocab.json").write_text(json.dumps(ids))
    write_csv(Path("a.csv"), ["source", "target"], [[">>x<< abab baba", "baba abab"]] * 4)
    of_source, of_target = (
        [ids[piece] for piece in model.encode(text, out_type=str)]
        for model, text in ((source, "abab baba"), (target, "baba abab"))
    )
    assert target.encode("baba abab", out_type=str) != source.encode("baba abab", out_type=str)

    bd.finetune(
        bd.prepare("m", "a.csv", task="seq2seq", validation=0), f"out.{format}", steps=60, lr=0.02, format=format
    )
    batch = next(bd.prepare(f"out.{format}", "a.csv", task="seq2seq", validation=0).batches(1))
    assert batch["input_ids"][0].tolist()[: len(of_source) + 2] == [3, *of_source, 0]
    assert batch["decoder_input_ids"][0].tolist()[: len(of_target) + 1] == [1, *of_target]
    assert bd.generate(f"out.{format}", ">>x<< abab baba", max_new_tokens=10) == ["baba abab"]
