"""Pairs, sets of labels, tags, vectors and chats, and the figures by which a result is judged."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import benday as bd
from benday.data.tokens import TextSettings
from benday.loop import training
from benday.tasks.description import Description
from benday.tasks.offsets import balancing_offsets
from support.helpers import assert_same, command, normal, perceptron, result_of, train
from support.sample_files import lines, write_csv
from support.text_models import (
    BAD,
    GOOD,
    WORDS,
    checkpoint,
    reviews,
    save_tokenizer,
    spelled,
    transformer,
    write_tokenizer,
)

SLOW = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Cut off")
TEMPLATE = (
    "{% for each in messages %}[CLS] {{ {'system': ',', 'user': ';', 'assistant': 'and'}[each.role] }} "
    "{{ each.content }} [SEP] very {% endfor %}{% if add_generation_prompt %}[CLS] and {% endif %}"
)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer("tokenizer.json")
    transformer().save("encoder.onnx")


def skewed(path="a.csv", rows=200):
    x = normal(rows, 5)
    return write_csv(Path(path), [*"abcde", "label"], ([*row, "rare" if row[0] > 1.4 else "usual"] for row in x))


# Results


def test_rare_classes_get_weights_and_evaluate_repeats_the_held_out_figures():
    job = bd.prepare(perceptron(), skewed(), validation=skewed("b.csv", 90))
    counts = np.bincount(next(job.batches(200))["labels"])
    np.testing.assert_allclose(job.loss.weight * counts, counts.mean())
    batch, trainer = next(job.batches(7)), bd.Trainer(job.model, job.loss)
    results = trainer.evaluate(batch)
    losses = np.logaddexp.reduce(results["logits"], axis=1) - results["logits"][np.arange(7), batch["labels"]]
    assert results["loss"] == pytest.approx(np.mean(losses * job.loss.weight[batch["labels"]]), rel=1e-5)
    assert "class_weights=False" in job.notes[-1]
    assert bd.prepare(perceptron(), "a.csv", class_weights=False).loss.weight is None
    result = bd.finetune(job, "out.onnx", epochs=12)
    scores = [each["validation"] for each in result["history"]]
    assert result["validation"]["f1"] == max(each["f1"] for each in scores) > result["validation"]["baseline"]["f1"]
    assert [each["epoch"] for each in result["history"]] == list(range(1, 13))
    found = bd.evaluate("out.onnx", "b.csv")
    assert found == result["validation"] | {"loss": pytest.approx(result["validation"]["loss"])}
    predicted = bd.predict("out.onnx", "b.csv")
    chances = [predicted[f"score_{label}"][row] for row, label in enumerate(predicted["label"])]
    assert found["loss"] == pytest.approx(-np.log(chances).mean(), rel=1e-5)


def test_offsets_undo_a_bias_against_rare_classes():
    labels, weights = np.repeat([0, 1, 2], [4000, 400, 40]), np.array([1.0, 10, 100])
    fair = normal(len(labels), 3) + np.eye(3)[labels]  # these are the logits that are best if all classes count alike
    found = balancing_offsets(fair - 1.5 * np.log(weights), labels, weights)
    np.testing.assert_allclose(found, 1.5 * np.log(weights), rtol=0.05)
    assert not balancing_offsets(fair[:9], labels[:9], weights).any()


def test_a_model_that_knows_its_rare_rows_by_heart_is_written_with_a_fair_bias():
    def noisy(path, counts, seed):
        labels = np.repeat([0, 1], counts)
        x = normal(len(labels), 60, seed=seed) + 0.25 * labels[:, None]
        return write_csv(Path(path), [*range(60), "label"], ([*row, each] for row, each in zip(x, labels, strict=True)))

    perceptron(inputs=60, hidden=32, classes=2).save("m.onnx")
    noisy("a.csv", [300, 15], 1), noisy("b.csv", [100, 100], 2), noisy("c.csv", [200, 200], 3)
    line = "m.onnx a.csv --validation b.csv --checkpoint state --epochs 30"
    result, written = train(line), bd.load("out.onnx").parameters
    assert all(each["recall"] > 0.6 for each in bd.evaluate("out.onnx", "c.csv")["classes"].values())
    assert train(line)["validation"] == result["validation"]
    assert_same(bd.load("out.onnx").parameters, written)
    plain = train("m.onnx a.csv --validation 0 --epochs 30")
    assert plain["loss"] == result["loss"]  # training never sees the held-out rows
    assert bd.evaluate("out.onnx", "c.csv")["classes"]["1"]["recall"] < 0.4


def test_patience_ends_a_run_that_gets_no_better_and_long_epochs_are_scored_within(monkeypatch):
    bd.finetune(bd.prepare(perceptron(), skewed()), "first.onnx", epochs=2)
    monkeypatch.setattr(training, "FEWEST_STEPS_BETWEEN_SCORES", 20)
    result = bd.finetune(bd.prepare("first.onnx", "a.csv", validation=0.02), "out.onnx", batch_size=2, lr=0, patience=2)
    assert [each["step"] for each in result["history"]] == [0, 25, 49, 74]
    assert (result["stopped_early"], result["steps"], result["best_step"]) == (True, 74, 25)
    assert "no better than before tuning" in result["cautions"][-1]
    with pytest.raises(bd.InputError, match="needs a validation set"):
        bd.finetune(bd.prepare("first.onnx", "a.csv", validation=0), "out.onnx", patience=2)


def test_a_regression_is_set_beside_the_mean_and_may_have_several_amounts():
    write_csv(Path("a.csv"), [*"abcde", "u", "v"], ([*row, row[0], 9 - row[1]] for row in normal(60, 5)))
    result = bd.finetune(
        bd.prepare(perceptron(), "a.csv", task="regress", label=["u", "v"], validation="a.csv"), "out.onnx", steps=150
    )
    found = bd.evaluate("out.onnx", "a.csv")
    assert found["rmse"] == pytest.approx(result["validation"]["loss"] ** 0.5, rel=1e-4)
    assert found["rmse"] < found["baseline"]["rmse"] / 2


@SLOW
def test_the_commands_say_when_a_model_is_no_better():
    perceptron().save("m.onnx")
    done = command(
        "train",
        "m.onnx",
        skewed(),
        "-o",
        "out.onnx",
        "--steps",
        9,
        "--lr",
        0.5,
        "--no-class-weights",
        "--frozen",
        "first",
    )
    assert ("The baseline is accuracy" in done.stdout, "as rare" in done.stdout) == (True, True)
    write_csv(Path("b.csv"), [*"abcde", "label"], [[0, 0, 0, 0, 0, "usual"], [0, 0, 0, 0, 0, "rare"]])
    assert "no better than always answering" in command("evaluate", "out.onnx", "b.csv").stdout
    assert result_of("evaluate", "out.onnx", "b.csv", cwd=".")["accuracy"] == 0.5
    assert "does not say what its task is" in command("evaluate", "m.onnx", "b.csv").stderr


# Pairs


def pair_tokenizer(path="tokenizer.json"):
    write_tokenizer(path, WORDS, WORDS[:5], "[UNK]", "[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1")


@pytest.mark.parametrize(
    ("header", "text"), [(("Sentence1", "Sentence2"), None), (("text", "text_pair"), None), (("p", "h"), ["p", "h"])]
)
def test_a_pair_has_the_templates_tokens_and_types(header, text):
    pair_tokenizer()
    write_csv(Path("a.csv"), [*header, "label"], [["the film", "was very very very dull", "x"], ["fun", "poor", "y"]])
    batch = next(
        bd.prepare("encoder.onnx", "a.csv", text=text, validation="a.csv", max_length=8).batches(2, held_out=True)
    )
    assert list(map(spelled, batch["input_ids"])) == [
        "[CLS] the film [SEP] was very very [SEP]",
        "[CLS] fun [SEP] poor [SEP] [PAD] [PAD] [PAD]",
    ]
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 0, 0, 0]]


@pytest.mark.parametrize(("lengths", "kept"), [((9, 9), (2, 3)), ((9, 8), (3, 2)), ((1, 9), (1, 4)), ((4, 0), (4, 0))])
def test_the_longer_text_of_a_pair_is_cut_first(lengths, kept):
    pair_tokenizer()
    (row,), _, _ = TextSettings(Path("tokenizer.json").read_text(), 8).pair_rows(
        ["fun " * lengths[0]], ["dull " * lengths[1]]
    )
    assert (spelled(row).count("fun"), spelled(row).count("dull")) == kept


@SLOW
@pytest.mark.parametrize("names", [("a", "b"), ("b", "a")])
def test_a_rerankers_one_score_is_kept_for_the_class_that_it_favours(names):
    model = checkpoint("BertForSequenceClassification", id2label={"0": "LABEL_0"})
    arrays = load_file("m/model.safetensors")
    save_file(
        arrays | {key: arrays[key][:1] for key in ("classifier.weight", "classifier.bias")}, "m/model.safetensors"
    )
    pair_tokenizer("m/tokenizer.json")
    pairs = [[first, second] for (first, _), (second, _) in zip(reviews(20), reviews(20, 1), strict=True)]
    scores = np.array(bd.predict(model, write_csv(Path("a.csv"), ["text", "text_pair"], pairs))["prediction"])
    write_csv(
        Path("b.csv"),
        ["text", "text_pair", "label"],
        ([*pair, names[int(each > np.median(scores))]] for pair, each in zip(pairs, scores, strict=True)),
    )
    job = bd.prepare(model, "b.csv")
    assert job.labels == list(names)
    for output, format in (("out.onnx", "onnx"), ("out", "transformers")):
        bd.finetune(job, output, steps=1, lr=0, format=format)
        np.testing.assert_allclose(
            bd.predict(output, "a.csv")[f"score_{names[1]}"], 1 / (1 + np.exp(-scores)), atol=1e-5
        )
        with pytest.raises(bd.InputError, match="no column 'text_pair'"):
            bd.predict(output, write_csv(Path("c.csv"), ["text"], [["fun"]]))


# Sets of labels


def with_flags(count=120):
    random = np.random.default_rng(0)
    return [[word for word in ("fun", "dull", "film") if random.random() < 0.5] for _ in range(count)]


@pytest.mark.parametrize("form", ["list", "bars", "printed", "columns"])
def test_each_form_of_a_set_of_labels(form):
    sets, label = with_flags(9), None
    cells = {"list": sets, "bars": [" | ".join(each).upper() for each in sets], "printed": list(map(str, sets))}
    if form == "columns":
        label = ["dull", "film", "fun"]
        data = write_csv(Path("a.csv"), ["text", *label], (["the", *(each in own for each in label)] for own in sets))
    else:
        data = lines({"text": "the", "label": each} for each in cells[form])
    job = bd.prepare("encoder.onnx", data, task="multi-label", label=label, validation=data)
    assert [each.lower() for each in job.labels] == ["dull", "film", "fun"]
    assert next(job.batches(9, held_out=True))["labels"].tolist() == [
        [each in own for each in ("dull", "film", "fun")] for own in sets
    ]


def test_labels_that_are_joined_by_commas_are_refused():
    with pytest.raises(bd.InputError, match=r"Put \| between"):
        bd.prepare(
            "encoder.onnx", lines({"text": "the", "label": each} for each in ("a", "b", "a, b")), task="multi-label"
        )


@SLOW
@pytest.mark.parametrize("format", ["onnx", "transformers"])
def test_sets_of_labels_are_learned(format):
    sets = with_flags()
    data, model = (
        lines({"text": " ".join(["the", *each]), "label": each} for each in sets),
        "encoder.onnx" if format == "onnx" else checkpoint("BertModel"),
    )
    job = bd.prepare(model, data, task="multi-label", validation=data)
    result = bd.finetune(job, "out", lr=0.02, epochs=25, format=format)
    assert (result["validation"]["f1"], result["cautions"], bd.evaluate("out", data)["accuracy"]) == (1, [], 1)
    assert bd.predict("out", data)["prediction"] == list(map(sorted, sets))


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


# Vectors


def test_a_text_may_be_longer_than_all_on_the_other_side_of_the_split():
    rows = [[" ".join(["very"] * (n + 1)), WORDS[5 + n]] for n in range(10)]
    job = bd.prepare("encoder.onnx", write_csv(Path("a.csv"), ["anchor", "positive"], rows), task="embed")
    assert bd.finetune(job, "out.onnx", steps=1)["steps"] == 1
    assert [sum(len(each["input_ids"]) for each in job.batches(9, held_out=side)) for side in (False, True)] == [18, 2]


@pytest.mark.parametrize("last", ["negative", "score"])
def test_the_losses_of_vectors(last):
    texts = [text for text, _ in reviews(12)]
    rows = [[texts[n], texts[n + 4], texts[n + 8] if last == "negative" else [3, 0, 5, 3][n]] for n in range(4)]
    rows[3][1] = rows[0][1]
    data = write_csv(Path("a.csv"), ["anchor", "positive", last], rows)
    job = bd.prepare("encoder.onnx", data, task="embed", validation=data)
    results = bd.Trainer(job.model, job.loss).evaluate(next(job.batches(4, held_out=True)))
    first, *others = results["sentence_embedding"].astype(float).reshape(4, -1, 16).transpose(1, 0, 2)
    if last == "negative":
        scores = 20 * first @ np.concatenate(others).T
        scores[[0, 3], [3, 0]] = -np.inf
        expected = np.mean(np.logaddexp.reduce(scores, axis=1) - scores.diagonal())
    else:
        cosines = 20 * (first * others[0]).sum(1)
        expected = np.log(
            1 + sum(np.exp(cosines[low] - cosines[high]) for low, high in [(1, 0), (1, 2), (1, 3), (0, 2), (3, 2)])
        )
    assert results["loss"] == pytest.approx(expected, rel=1e-4)


@SLOW
@pytest.mark.parametrize("format", ["onnx", "transformers"])
def test_vectors_are_learned_and_written(format):
    pairs = [[f"the {WORDS[5 + n]}", f"very {WORDS[11 + n]}"] for n in range(6)]
    data = write_csv(Path("a.csv"), ["anchor", "positive"], pairs)
    model = "encoder.onnx" if format == "onnx" else checkpoint("BertForMaskedLM")
    result = bd.finetune(
        bd.prepare(model, data, task="embed", validation=data), "out", lr=0.01, epochs=60, format=format
    )
    assert result["validation_before"]["recall_at_1"] < result["validation"]["recall_at_1"] == 1
    assert bd.evaluate("out", data)["mrr"] == 1
    Path("a.txt").write_text("\n".join(each for pair in pairs for each in pair))
    for source, is_tuned in (("out", True), (model, False)):
        result_of("run", source, "a.txt", "-o", "vectors.npz", cwd=".")
        vectors = np.load("vectors.npz")["embeddings"]
        np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), np.ones(12), 1e-5)
        assert ((vectors[::2] @ vectors[1::2].T).argmax(1).tolist() == list(range(6))) == is_tuned


# Chats


def chat_model(template=TEMPLATE):
    Path(checkpoint("LlamaForCausalLM"), "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return "m"


def turns(*texts, roles=("user", "assistant")):
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]


def scored_in(job):
    batch = next(job.batches(1))
    ids, labels = batch["input_ids"][0], batch["labels"][0]
    np.testing.assert_array_equal(labels[labels >= 0], ids[labels >= 0])
    return " ".join(
        WORDS[each].upper() if label >= 0 else WORDS[each].lower() for each, label in zip(ids, labels, strict=True)
    )


def test_the_template_of_a_given_tokenizer_is_kept_with_the_model():
    data = lines([{"prompt": "the", "completion": "fun"}] * 3)
    job = bd.prepare(chat_model(), data, task="chat", tokenizer="m/tokenizer.json")
    assert Description.of(job.model).text.chat["source"] == TEMPLATE


def test_only_answers_and_their_end_tokens_are_scored():
    row = {"messages": [{"role": "system", "content": "was"}, *turns("fun", "fun", "the", "dull film")]}
    assert scored_in(bd.prepare(chat_model(), lines([row]), task="chat")) == (
        "[cls] , was [sep] very [cls] ; fun [sep] very [cls] and FUN [SEP] very "
        "[cls] ; the [sep] very [cls] and DULL FILM [SEP] very"
    )


@pytest.mark.parametrize(
    "row",
    [
        {"Prompt": "the", "Completion": "fun"},
        {"prompt": turns("the"), "completion": turns("fun", roles=["assistant"])},
        {"conversations": [{"from": "human", "value": "the"}, {"from": "gpt", "value": "fun"}]},
        {"messages": turns([{"type": "text", "text": "the"}], "fun")},
    ],
)
def test_each_form_of_a_conversation(row):
    assert (
        scored_in(bd.prepare(chat_model(), lines([row]), task="chat"))
        == "[cls] ; the [sep] very [cls] and FUN [SEP] very"
    )


def test_rows_that_are_cut_before_their_answer_are_counted():
    data = lines([{"prompt": "the " * 9, "completion": "fun"}, {"prompt": "the", "completion": "fun " * 9}])
    job = bd.prepare(chat_model(), data, task="chat", max_length=9)
    assert scored_in(job).endswith("and FUN FUN")
    assert "1 of the 2 rows of 'a.jsonl' have no answer in their first 9 tokens" in " ".join(job.notes)


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (None, {"messages": turns("the", "fun")}, "no chat template"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", {"messages": turns("the", "fun")}, "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", {"messages": turns("the", "fun")}, "line 1.*must alternate"),
        (TEMPLATE, {"messages": turns("the")}, "no answer"),
        (TEMPLATE, {"messages": turns("the", "fun", roles=("usr", "assistant"))}, "role 'usr'"),
        (TEMPLATE, {"messages": ["the", "fun"]}, "role and a content"),
        (TEMPLATE, {"prompt": "the", "input": "film", "completion": "fun"}, "column 'input'"),
        (TEMPLATE, {"prompt": "the"}, "no column 'completion'"),
    ],
)
def test_faults_in_conversations(template, row, message):
    with pytest.raises(bd.InputError, match=message):
        bd.prepare(chat_model(template), lines([row]), task="chat")


@SLOW
@pytest.mark.parametrize(("format", "template"), [("onnx", TEMPLATE), ("peft", TEMPLATE), ("transformers", None)])
def test_a_tuned_model_answers_a_plain_prompt_and_stops(format, template):
    answers = {"the film": "great fun", "the": "dull", "film film": "poor"}
    data = lines([{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()] * 4)
    job = bd.prepare(chat_model(template), data, task="chat", validation=0, lora=8 if format == "peft" else None)
    bd.finetune(job, "out", steps=200, lr=0.02, format=format)
    assert [each.strip() for each in bd.generate("out", list(answers), max_new_tokens=8)] == list(answers.values())
    Path("new.txt").write_text("\n".join(answers))
    for source, times in (("new.txt", 1), (data, 4)):
        assert [each.strip() for each in bd.predict("out", source)["prediction"]] == list(answers.values()) * times
