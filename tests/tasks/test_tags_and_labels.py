"""The layouts in which tags and sets of labels come, and labels on their way out to a CSV file."""

import csv
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from support.helpers import command, normal
from support.sample_files import lines, write_csv
from support.text_models import BAD, GOOD, reviews, save_tokenizer, spelled, transformer

SENTENCES = [[("the", "O"), ("great", "B-X"), ("fun", "I-X")], [("dull", "B-Y"), ("film", "O")]]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer("tokenizer.json")
    transformer().save("encoder.onnx")


def prepared(data, task, model="encoder.onnx", **options):
    return bd.prepare(model, data, task=task, validation=data, **options)


def tagged_words(job):
    """Return each sentence as the model sees it, in pairs of a word and its tag."""
    batch = next(job.batches(99, held_out=True))
    return [
        [(spelled([token]), job.labels[label]) for token, label in zip(ids, labels, strict=True) if label >= 0]
        for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True)
    ]


def write_conll(line, comment="", name="a.conll"):
    blocks = []
    for number, sentence in enumerate(SENTENCES):
        rows = [
            line.format(
                sentence=number,
                place=place,
                number=place + 1,
                word=word,
                tag=tag,
                inner="B-Z" if word == "fun" else "O",
                same="B-X" if word == "fun" else "O",
                coarse=tag.replace("X", "ANY").replace("Y", "ANY"),
                phrase="I-NP" if place else "B-NP",
            )
            for place, (word, tag) in enumerate(sentence)
        ]
        blocks.append(comment + "\n".join(rows) + "\n")
    Path(name).write_text("\n".join(blocks))
    return name


LAYOUTS = {
    "numbered": ("{number}\t{word}\t{tag}", ""),
    "numbered from zero": ("{place} {word} {tag}", ""),
    "GermEval": ("{number}\t{word}\t{tag}\t{inner}", "#\tnews/page\t[2009-10-17]\t-\n"),
    "Universal NER": ("{number}\t{word}\t{tag}\t-\tann", "# sent_id = 1\n# text = the film\n"),
    "CoNLL-U": ("{number}\t{word}\t_\t{tag}\t_\t_\t0\troot\t_\t_", "# sent_id = 1\n# Review: is it?\n#checked\n"),
    "CoNLL-2003": ("{word} NN {phrase} {tag}", "-DOCSTART- -X- -X- O\n\n"),
    "CoNLL-2003 numbered": ("{number} {word} NN {phrase} {tag}", ""),
    "MultiCoNER": ("{word} _ _ {tag}", "# id 5f3\tdomain=train\n"),
    "a comment of two words": ("{word} {tag}", "# checked\n"),
    "a numbering comment": ("{word} {tag}", "#sent 1\n"),
    "a comment with a tab": ("{word}\t{tag}", "# id 0\tdomain=en\n"),
    "segments before entities": ("{word} B {tag}", ""),
    "German CoNLL-2003": ("{word} {word} NN I-NC {tag}", ""),
    "coarse before fine": ("{word} {coarse} {tag}", ""),
    "nested with the same types": ("{word} {tag} {same}", ""),
    "tag first": ("{tag}\t{word}", ""),
    "sentence's number": ("{sentence}\t{word}\t{tag}", ""),
    "offsets": ("{word}\t{tag}\t{place}\t{number}", ""),
    "nested": ("{word}\t{tag}\t{inner}\tO\t", ""),
    "numbers as floats": ("{number}.0e+00\t{word}\t{tag}", ""),
    "quoted": ('"{word}"\t"{tag}"', ""),
    "WikiANN": ("en:{word}\t{tag}", ""),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_words_and_tags_of_each_layout_are_found(layout):
    assert tagged_words(prepared(write_conll(*LAYOUTS[layout]), "tag")) == SENTENCES


@pytest.mark.parametrize(
    ("headings", "line"),
    [
        ("word\ttag", "{word}\t{tag}"),
        ("word\ttag\tpos", "{word}\t{tag}\tNN"),
        ("lemma\tlabel\ttoken", "x{word}\t{tag}\t{word}"),
        ("word\ttag\tner", "{word}\tNN\t{tag}"),
        ("word\ttag", "{number}\t{word}\t{tag}"),
    ],
)
def test_a_line_of_headings_names_the_columns(headings, line):
    Path("a.tsv").write_text(f"{headings}\n" + Path(write_conll(line)).read_text())
    assert tagged_words(prepared("a.tsv", "tag")) == SENTENCES


def test_a_note_names_the_chosen_columns():
    job = prepared(write_conll("{number} {word} NN {tag}"), "tag")
    assert "from column 2 and the tags from column 4" in " ".join(job.notes)


def test_a_hashtag_may_have_a_part_of_speech_of_its_own():
    Path("a.conll").write_text("#sent 1\n#fun HT\nthe DT\nfilm NN\n")
    assert prepared("a.conll", "tag").labels == ["DT", "HT", "NN"]


@pytest.mark.parametrize("word", ["#", "#fun", " ", "\xa0", "\u3000"])
def test_a_hashtag_or_a_space_is_a_word(word):
    Path("a.conll").write_text(f"{word}\tB-X\nthe\tO\n{word}\tO\nfun\tB-Y\n", encoding="utf-8")
    assert [tag for _, tag in tagged_words(prepared("a.conll", "tag"))[0]] == ["B-X", "O", "O", "B-Y"]


def test_columns_that_are_in_doubt_are_chosen_by_number():
    data = write_conll("{number}\t{word}\tx{word}\tx{tag}", name="a.tsv")
    with pytest.raises(bd.InputError, match=r"unclear which columns.*text='2' and label='3'"):
        prepared(data, "tag")
    assert tagged_words(prepared(data, "tag", text="2", label="4"))[1] == [("dull", "xB-Y"), ("film", "xO")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1\tthe\n2\tfilm\n", "words and no tags"),
        ("the 0\nfun B-X\n", "letter O"),
        ("the O\nfilm _\nfun B-X\n", "missing tag"),
        ("the\tO\n\tB-X\n", "Line 2 .* no word"),
        ("Annual report\n\nthe O\ngreat B-X\nfun I-X\n", "'report'.* the only one"),
        ("\n", "no text"),
    ],
)
def test_faults_in_conll(content, message):
    Path("a.conll").write_text(content)
    with pytest.raises(bd.InputError, match=message):
        prepared("a.conll", "tag")


def test_plain_sentences_are_told_from_conll_when_a_period_is_a_tag():
    Path("a.conll").write_text("the DT\nfilm NN\n. .\n")
    prepared("a.conll", "tag").model.save("tagger.onnx")
    words = [["the", "film", "."], ["the", "fun", "."]]
    for content in (
        "the film .\nthe fun .\n",
        "the DT\nfilm NN\n. .\n\nthe DT\nfun NN\n. .\n",
        "# text = the film\n1\tthe\n2\tfilm\n3\t.\n\n1\tthe\n2\tfun\n3\t.\n",
        "the\nfilm\n.\n\nthe\nfun\n.\n",
    ):
        Path("new.txt").write_text(content)
        assert bd.predict("tagger.onnx", "new.txt")["tokens"] == words


def test_numbered_tags_take_a_taggers_names_only_in_its_own_order():
    def write_tags(name, outside, bad, good):
        sentences = [text.split() for text, _ in reviews(60)]
        tags = [[good if word in GOOD else bad if word in BAD else outside for word in words] for words in sentences]
        rows = ({"tokens": words, "tags": own} for words, own in zip(sentences, tags, strict=True))
        return Path(lines(rows)).rename(name)

    named = write_tags("named.jsonl", "O", "B-BAD", "B-GOOD")
    same, other = write_tags("same.jsonl", 0, 1, 2), write_tags("other.jsonl", 0, 2, 1)
    bd.finetune(bd.prepare("encoder.onnx", named, task="tag", max_length=6), "tagger.onnx", lr=0.01, epochs=12)
    assert tagged_words(prepared(same, "tag", "tagger.onnx")) == tagged_words(prepared(named, "tag", "tagger.onnx"))
    job = prepared(other, "tag", "tagger.onnx")
    assert {tag for sentence in tagged_words(job) for word, tag in sentence if word in GOOD} == {"1"}

    assert bd.evaluate("tagger.onnx", same) == bd.evaluate("tagger.onnx", named)
    with pytest.raises(bd.InputError, match="another order"):
        bd.evaluate("tagger.onnx", other)
    with pytest.raises(bd.InputError, match="not in the training data"):
        bd.prepare("encoder.onnx", named, task="tag", validation=other)

    # The head takes each entity for the other kind. It is right only about the words outside, which do not count.
    job.model.save("numbered.onnx")
    assert bd.evaluate("numbered.onnx", other)["f1"] == 0


def with_labels(*labels):
    return lines({"text": "the", "label": label} for label in labels)


@pytest.mark.parametrize(
    "labels",
    [
        ([0, 1], [1, 0]),
        ([0.0, 1.0], [1.0, 0.0]),
        ([False, True], [True, False]),
        ("[false, true]", "[true, false]"),
        ("0 1", "1 0"),
        ("0,1", "1,0"),
        ("0|1", "1|0"),
        ("[0. 1.]", "[1. 0.]"),
        ([1], [0]),
    ],
)
def test_flags_in_each_spelling(labels):
    job = prepared(with_labels(*labels), "multi-label")
    assert next(job.batches(2, held_out=True))["labels"].tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (([0, 0, 1], [1, 0]), "2 flags, and another row 3"),
        (([0.2, 0.8], [0.9, 0.1]), "0 or 1 for each class"),
        ((["n/a", 1, 1], [1, 0, 0]), "0 or 1 for each class"),
        (([-1, 1], [1, -1]), "0 or 1 for each class"),
        (([0, 2, 0], [1, 0, 0]), "0 or 1 for each class"),
        ((["a"], None), "is missing"),
        ((["a"], ["b", float("nan")]), "no list of names"),
        (("['C++' 'C#']", "['C#']"), "no list of names"),
        (("a, b", "a, c"), "seems to list others"),
        (("clear forest", "clear"), "seems to list others"),
        (("haze primary", "clear primary", "cloudy"), "seems to list others"),
        (("clear primary", "clear primary water", ""), "seems to list others"),
        (("010", "110"), "flags or one class"),
    ],
)
def test_lists_that_would_be_misread_are_refused(labels, message):
    with pytest.raises(bd.InputError, match=message):
        prepared(with_labels(*labels), "multi-label")


def test_a_name_may_contain_another():
    job = prepared(with_labels("science", "science fiction", "", "drama"), "multi-label")
    assert job.labels == ["drama", "science", "science fiction"]


def test_labels_in_another_letter_case_are_one_class_as_for_classify():
    job = prepared(with_labels(["IT"], ["IT", "de"], ["it"]), "multi-label")
    assert job.labels == ["de", "IT"]
    assert "{'it': 'IT'} are each read as the other spelling" in " ".join(job.notes)


def test_flags_take_a_heads_names_only_in_its_own_order():
    b, x = bd.Builder(), normal(40, 3)
    scores = b.input("x", np.float32, ["batch", 3]) @ b.parameter("w", np.eye(3, dtype=np.float32))
    b.build(b.op.Identity(scores, name="logits")).save("model.onnx")
    Path("config.json").write_text('{"id2label": {"0": "a", "1": "b", "2": "c"}}')
    for order, names in (([0, 1, 2], ["a", "b", "c"]), ([0, 2, 1], ["0", "1", "2"])):
        np.savez("a.npz", x=x, labels=(x[:, order] > 0).astype(int))
        assert prepared("a.npz", "multi-label", "model.onnx").labels == names


def test_labels_and_texts_read_back_unchanged_from_a_csv_and_no_text_is_a_formula():
    labels = ["+", "-", "-1", "+ve", "-LRB-", "@home", "=", "'quoted"]
    texts = ["=1+1", "- fun", "@film the", "'=1+1", "'the", "-", "=SUM(A1)", "the"]
    data = write_csv(Path("a.csv"), ["text", "label"], zip(texts, labels, strict=True))
    prepared(data, "classify").model.save("model.onnx")
    assert command("run", "model.onnx", data, "-o", "out.csv").returncode == 0
    with open("out.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    expected = bd.predict("model.onnx", data)
    assert [row["label"] for row in rows] == labels
    assert [row["prediction"] for row in rows] == expected["prediction"]
    assert [row["text"] for row in rows] == ["'=1+1", "'- fun", "'@film the", "''=1+1", "'the", "-", "'=SUM(A1)", "the"]
    assert bd.predict("model.onnx", "out.csv")["text"] == texts
