"""The usual metrics, as scikit-learn and SciPy define them, each with what a constant answer would get."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benday.ir.types import Array

Metrics = dict[str, Any]
#: These metrics grow with the classes, so a run's history keeps them only where they are shown.
DETAILS = ("classes", "confusion")
MOST_CONFUSED_CLASSES = 1000


def _share(part: Array, whole: Array) -> Array:
    return np.asarray(part / np.maximum(whole, 1))


def by_class(names: Sequence[str], hits: Array, chosen: Array, true: Array) -> Metrics:
    columns = {"precision": _share(hits, chosen), "recall": _share(hits, true), "f1": _share(2 * hits, chosen + true)}
    columns["rows"] = true
    return {name: {key: column[number].item() for key, column in columns.items()} for number, name in enumerate(names)}


def _macro_f1(hits: Array, chosen: Array, true: Array) -> float:
    """Return the mean F1 over the classes that are true or predicted at least once."""
    return float(_share(2 * hits, chosen + true).sum() / max(np.count_nonzero(chosen + true), 1))


def class_metrics(predicted: Array, labels: Array, names: Sequence[str]) -> Metrics:
    """Return the metrics for one class in each row. The confusion matrix has a row for each true class."""
    count = len(names)
    hits, chosen, true = (
        np.bincount(classes, minlength=count) for classes in (labels[predicted == labels], predicted, labels)
    )
    is_commonest = np.arange(count) == true.argmax()
    pairs = np.bincount(labels * count + predicted, minlength=count**2) if count <= MOST_CONFUSED_CLASSES else None
    return {
        "accuracy": float(hits.sum() / len(labels)),
        "f1": _macro_f1(hits, chosen, true),
        "baseline": {
            "accuracy": float(true.max() / len(labels)),
            "f1": _macro_f1(true * is_commonest, len(labels) * is_commonest, true),
        },
        "classes": by_class(names, hits, chosen, true),
        "confusion": None if pairs is None else pairs.reshape(count, count).tolist(),
    }


def label_set_metrics(predicted: Array, labels: Array, names: Sequence[str]) -> Metrics:
    """Return the metrics for a flag of each class in each row. Accuracy is the share of rows with all flags right."""

    def overall(flags: Array) -> Metrics:
        hits, chosen, true = (flags & labels).sum(0), flags.sum(0), labels.sum(0)
        return {
            "accuracy": float(np.all(flags == labels, axis=1).mean()),
            "f1": _macro_f1(hits, chosen, true),
            "micro_f1": float(_share(2 * hits.sum(), chosen.sum() + true.sum())),
        }

    commonest = np.broadcast_to(labels.mean(0) > 0.5, labels.shape)
    classes = by_class(names, (predicted & labels).sum(0), predicted.sum(0), labels.sum(0))
    return overall(predicted) | {"baseline": overall(commonest), "classes": classes}


def pearson(first: Array, second: Array) -> float | None:
    """Return Pearson's correlation, or None if either array is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else None


def mean_ranks(values: Array) -> Array:
    """Return the rank of each value. Equal values share their mean rank."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[places])


def spearman(first: Array, second: Array) -> float | None:
    return pearson(mean_ranks(first), mean_ranks(second))


def regression_metrics(predicted: Array, labels: Array) -> Metrics:
    """Return RMSE and MAE for arrays with a column for each target. A single target gets correlations too."""

    def errors(guesses: Array) -> Metrics:
        return {
            "rmse": float(np.sqrt(np.mean((guesses - labels) ** 2))),
            "mae": float(np.mean(np.abs(guesses - labels))),
        }

    alike = {
        correlation.__name__: correlation(predicted[:, 0], labels[:, 0])
        for correlation in (pearson, spearman)
        if labels.shape[1] == 1
    }
    return errors(predicted) | alike | {"baseline": errors(labels.mean(0))}


def without_details(metrics: Metrics) -> Metrics:
    return {key: value for key, value in metrics.items() if key not in DETAILS}


def warnings_about_classes(metrics: Metrics, constant: str) -> list[str]:
    if "classes" not in metrics:  # an older run scored it
        return []
    found, baseline = [], metrics["baseline"]
    if metrics["f1"] <= baseline["f1"]:
        found.append(f"The model does no better than always answering {constant}.")
    elif metrics["accuracy"] <= baseline["accuracy"]:
        found.append(f"By accuracy, the model does no better than always answering {constant}, though by F1 it does.")
    if missed := [name for name, of_class in metrics["classes"].items() if of_class["rows"] and not of_class["recall"]]:
        found.append(f"It gets no row right of the classes {missed!r:.200}.")
    return found
