"""Against the answers of scikit-learn 1.x, SciPy, seqeval 1.2 and sacreBLEU 2 to the same inputs."""

import numpy as np
import pytest

from benday.tasks.metrics.entities import entity_metrics
from benday.tasks.metrics.standard import class_metrics, label_set_metrics, regression_metrics, warnings_about_classes
from benday.tasks.metrics.text import text_metrics


def test_classes_of_which_one_is_never_chosen_and_one_never_occurs():
    found = class_metrics(np.array([0, 0, 1, 1, 0, 0, 1]), np.array([0, 0, 0, 1, 1, 2, 0]), "abcd")
    assert (found["accuracy"], found["f1"]) == pytest.approx((3 / 7, 0.3))
    assert found["classes"]["b"] == pytest.approx({"precision": 1 / 3, "recall": 0.5, "f1": 0.4, "rows": 2})
    assert found["confusion"] == [[2, 2, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]]
    assert found["baseline"] == pytest.approx({"accuracy": 4 / 7, "f1": 8 / 33})
    assert "['c']" in warnings_about_classes(found, "a")[-1]


def test_a_model_that_never_picks_the_small_class_is_called_no_better():
    found = class_metrics(np.zeros(500, int), np.repeat([0, 1], [475, 25]), ["common", "rare"])
    assert (found["accuracy"], found["f1"]) == pytest.approx((0.95, 0.487179), abs=1e-6)
    assert warnings_about_classes(found, "that")[0] == "The model does no better than always answering that."


def test_sets_of_labels():
    labels, predicted = (
        np.array([[1, 0, 1], [1, 1, 0], [0, 0, 0], [1, 0, 0]]),
        np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 0]]),
    )
    found = label_set_metrics(predicted != 0, labels != 0, "abc")
    assert (found["accuracy"], found["f1"], found["micro_f1"]) == pytest.approx((0.25, 22 / 45, 0.6666667))


def test_amounts_with_ties():
    found = regression_metrics(np.array([[1.0], [2], [2], [5]]), np.array([[1.0], [3], [2], [3]]))
    expected = {"rmse": 1.118034, "mae": 0.75, "pearson": 0.703526, "spearman": 0.833333}
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert regression_metrics(np.ones((3, 1)), np.arange(3.0)[:, None])["spearman"] is None


@pytest.mark.parametrize(
    ("labels", "predicted", "expected"),
    [
        ("B-P I-P O B-L B-L", "B-P I-P O B-L I-L", (1 / 2, 1 / 3, 0.4)),
        ("B-P I-P O I-L I-P", "I-P I-P O B-L B-P", (1, 1, 1)),
        ("S-P B-L E-L S-L O", "S-P B-L I-L E-L O", (1 / 2, 1 / 3, 0.4)),
        ("B-P I-P O O O", "B-P I-L O O O", (0, 0, 0)),
        ("O O B-P O O", "O O O O O", (0, 0, 0)),
    ],
)
def test_entities(labels, predicted, expected):
    found = entity_metrics(predicted.split(), labels.split(), f"{labels} {predicted}".split())
    assert (found["precision"], found["recall"], found["f1"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("answers", "references", "expected"),
    [
        (["the cat sat", "Grüße"], ["the cat is sitting", "Grüsse!"], (0, 29.080885)),
        (["ab", "", "abcdefg"], ["abc", "a", "ab"], (0, 57.213930)),
        ([" a  b", "c"], ["a b", "c"], (1, 100)),
        ([""], ["a"], (0, 0)),
    ],
)
def test_generated_texts(answers, references, expected):
    found = text_metrics(answers, references)
    assert (found["exact_match"], found["chrf"]) == pytest.approx(expected)
