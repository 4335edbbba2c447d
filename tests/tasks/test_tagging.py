"""Jobs with a tag for each word."""

from pathlib import Path

import pytest

import benday as bd
from support.sample_files import lines, write_csv
from support.text_models import (
    BAD,
    GOOD,
    checkpoint,
    reviews,
    save_tokenizer,
    transformer,
)

SLOW = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Cut off")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer("tokenizer.json")
    transformer().save("encoder.onnx")


# Tags


def tagged(count=60):
    for text, _ in reviews(count):
        yield (words := text.split()), ["B-GOOD" if each in GOOD else "B-BAD" if each in BAD else "O" for each in words]


@pytest.mark.parametrize("form", ["a.jsonl", "a.csv", "a.conll", "a.tsv", "a.conllu"])
def test_each_form_of_tagged_text(form):
    sentences = [(["the", "great film", "#"], ["O", "B-X", "O"]), (["dull", "\u200b"], ["B-Y", "I-Y"])]
    if form == "a.jsonl":
        lines({"id": 1, "tokens": words, "ner_tags": tags} for words, tags in sentences)
    elif form == "a.csv":
        write_csv(Path(form), ["Tokens", "Tags"], ([str(words), " ".join(tags)] for words, tags in sentences))
    else:
        line = "{0}\t{1}\t_\t{2}" + "\t_" * 6 if form == "a.conllu" else "{1}\tNN\t{2}"
        blocks = (
            "\r\n".join(line.format(n, *each) for n, each in enumerate(zip(*own, strict=True), 1)) for own in sentences
        )
        Path(form).write_text("-DOCSTART- -X- O\n\n# sent_id = 1\n" + "\n\n\n".join(blocks))
    job = bd.prepare("encoder.onnx", form, task="tag", validation=form)
    assert job.labels == ["O", "B-X", "B-Y", "I-Y"]
    assert next(job.batches(2, held_out=True))["labels"].tolist() == [
        [-100, 0, 1, -100, 0, -100],
        [-100, 2, 3, -100, -100, -100],
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "1 tags for 2 words"),
        ("a.conll", "the O\nfilm\n", "Line 2 .* 1 columns"),
        ("a.conll", "the O\nfilm o\nfun B-X", "spelled in one way"),
        ("a.csv", "tokens,tags\nthe,O\nfun,B-X", "one word in each row"),
    ],
)
def test_faults_in_tagged_text(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(bd.InputError, match=message):
        bd.prepare("encoder.onnx", name, task="tag")


@pytest.mark.parametrize("format", ["onnx", pytest.param("peft", marks=SLOW)])
def test_tags_are_learned_and_a_long_sentence_gets_one_for_each_word(format):
    data = lines({"tokens": words, "tags": tags} for words, tags in tagged())
    options = {"model": "encoder.onnx"} if format == "onnx" else {"model": checkpoint("DistilBertModel"), "lora": 8}
    result = bd.finetune(
        bd.prepare(data=data, task="tag", max_length=6, **options), "out", lr=0.01, epochs=12, format=format
    )
    assert (result["validation"]["f1"], result["validation"]["baseline"]["f1"]) == (1, 0)
    Path("new.txt").write_text("\n".join(" ".join(words) for words, _ in tagged(5)))
    assert bd.predict("out", "new.txt")["prediction"] == [tags for _, tags in tagged(5)]
    assert bd.evaluate("out", data)["classes"]["BAD"]["rows"] == 60
