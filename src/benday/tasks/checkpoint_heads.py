"""For a model from a checkpoint, a task takes the head of transformers' class, so that the result goes back there."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from benday.base.errors import ModelError
from benday.base.names import fresh_name
from benday.data.classes import label_key
from benday.formats.onnx.document import Document
from benday.formats.pretrained import Pretrained, label_names
from benday.ir.arrays import read_only
from benday.ir.types import FLOAT32, Array
from benday.models.pretrained.building import architecture_of, class_for, model_type_of
from benday.models.pretrained.decoder import Decoder
from benday.models.pretrained.rebuilding import rebuilt
from benday.models.pretrained.sentences import SENTENCE_FILES, modules_of
from benday.models.pretrained.writing import source_of
from benday.tasks.companions import tokenizer_files, tokenizer_in
from benday.tasks.description import Description
from benday.tasks.heads import Headed

SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
#: By the problem_type of a head for a text or an image, or else by the kind of head.
TASKS = {
    SINGLE_LABEL: "classify",
    MULTI_LABEL: "multi-label",
    REGRESSION: "regress",
    "tokens": "tag",
    "masked": "masked-lm",
    "next": "lm",
    "translation": "seq2seq",
}
ROW_HEADS = ("text", "image")


def _source(document: Document) -> Pretrained:
    return source_of(document, "transformers")


def label_count(document: Document, kinds: Collection[str] = ROW_HEADS) -> int:
    """How many scores its head gives, if that is of one of those kinds."""
    source = _source(document)
    return len(document.arrays[f"{source.label_layer}.weight"]) if source.kind in kinds else 0


def _with_kind(document: Document, kind: str) -> Pretrained:
    source = _source(document)
    if not class_for(source.config, kind):
        classes = architecture_of(source.config).classes(model_type_of(source.config))
        raise ModelError(
            f"This architecture has no head for the task, but only {', '.join(classes)}. Choose another --task."
        )
    of_sentences = (*SENTENCE_FILES, *(f"{place}/config.json" for _, place, _ in modules_of(source)))
    files = {name: each for name, each in source.files.items() if name not in of_sentences}
    return replace(source, kind=kind, files=files)


def _headed(document: Document) -> Headed:
    source = _source(document)
    modules = dict.fromkeys(name.rpartition(".")[0] for name in source.drawn)
    change = f"The head of {class_for(source.config, source.kind)} starts anew in {', '.join(modules)}."
    head = source.head if source.label_layer else source.drawn
    return Headed(document, "logits", list(head), change if modules else None, list(source.drawn))


def with_language_head(document: Document, kind: str, seed: int) -> Headed:
    return _headed(rebuilt(document, _with_kind(document, kind), seed, keeps_labels=False))


def with_label_head(
    document: Document,
    described: Description,
    seed: int,
    keeps: bool,
    targets: Array | None = None,
    is_multiple: bool = False,
    kind: str | None = None,
) -> Headed:
    """For the described classes, or for `targets`, at whose mean and scale a new head starts."""
    wanted = _with_kind(document, kind or ("image" if "pixel_values" in document.inputs else "text"))
    labels = described.labels if targets is None else [f"LABEL_{number}" for number in range(targets.shape[1])]
    labels = labels[1:] if described.has_one_score else labels
    config = architecture_of(wanted.config).with_labels(wanted.config, labels)
    is_multiple |= described.has_one_score  # transformers' name for a sigmoid
    config["problem_type"] = MULTI_LABEL if is_multiple else SINGLE_LABEL if targets is None else REGRESSION
    if (text := described.text) and issubclass(architecture_of(config), Decoder):
        # transformers finds a row's last token by the config's id alone, so that must be the one that it pads with.
        own = tokenizer_in(files, config)[1] if (files := tokenizer_files(document, None)) else {}
        padding = text.following(own, config | {"pad_token_id": None}).special("pad")
        text.specials["pad"] = config["pad_token_id"] = text.special("pad") if padding is None else padding
    wanted = replace(wanted, config=config, spread=wanted.spread if keeps else None)
    found = rebuilt(document, wanted, seed, keeps)
    if targets is not None and not keeps:
        bias = f"{_source(found).label_layer}.bias"
        middle = targets.mean(0, float) if bias in found.arrays else 0
        spread = np.sqrt(np.mean(np.square(targets - middle, dtype=float), axis=0))
        spread = np.where(spread > 0, spread, 1)
        found = rebuilt(document, replace(wanted, spread=spread), seed, keeps)
        found.arrays |= {bias: read_only((middle / spread).astype(FLOAT32))} if bias in found.arrays else {}
    headed, published = _headed(found), label_names(_source(document).config)
    if (
        keeps
        and targets is None
        and len(published) > 1
        and list(map(label_key, published)) != list(map(label_key, labels))
    ):
        pairs = ", ".join(f"{old} for {new}" for old, new in zip(published, labels, strict=True))
        headed.change = f"The head goes on from its own classes, in their order: {pairs:.200}."
    return headed


def description_for_training(document: Document) -> Description:
    """A folder that Benday has tuned goes on with its task and labels, as an ONNX file does."""
    source = document.pretrained
    if not source or not source.feeding:
        return Description.of(document)
    described = description_for_use(document)
    if not described.name and "sentence_embedding" in document.outputs:
        described.name = "embed"
    return described


def description_for_use(document: Document) -> Description:
    """For predictions and scores. A checkpoint that names no task has the one that its class is for."""
    described = Description.of(document)
    if described.name or not document.pretrained:
        return described
    source, count, taken = _source(document), label_count(document, (*ROW_HEADS, "tokens")), set[str]()
    if described.has_one_score:
        return replace(described, name="classify")
    problem = str(source.config.get("problem_type") or (REGRESSION if count == 1 else SINGLE_LABEL))
    name = (
        "chat"
        if source.kind == "next" and source.feeding.get("task") == "chat"
        else TASKS.get(problem if source.kind in ROW_HEADS else source.kind)
    )
    labels = [fresh_name(each, taken) for each in label_names(source.config)]
    labels = labels if len(labels) == count else list(map(str, range(count)))
    return replace(described, name=name, labels=[] if name == "regress" else labels)
