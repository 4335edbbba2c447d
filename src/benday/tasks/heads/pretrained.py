"""A pretrained model takes the head of transformers' class for the task, so that transformers loads the result."""

import json
from dataclasses import replace

import numpy as np

from benday.base.errors import ModelError
from benday.base.options import option
from benday.data.labels.classes import label_key
from benday.formats.pretrained import HeadKind, Pretrained, label_names
from benday.ir.arrays import read_only
from benday.ir.types import FLOAT32, Array
from benday.models.model import Model
from benday.models.pretrained.building import with_head
from benday.models.pretrained.heads import SPAN_OUTPUTS
from benday.models.pretrained.registry import architecture_of, class_for, model_type_of
from benday.models.pretrained.sentences import MODULES, POOLING_FILE, SENTENCE_FILES, SWITCHES, modules_of
from benday.models.pretrained.tokenizer_reading import tokenizer_settings_in
from benday.models.pretrained.writing import source_of
from benday.tasks.config.audio import takes_audio
from benday.tasks.config.model_files import tokenizer_files
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.heads.head import EMBEDDING, Head, ModelWithHead

#: The values of a config's `problem_type`.
SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"
ROW_HEADS: tuple[HeadKind, ...] = ("sequence-classification", "image-classification", "audio-classification")
OF_CLASSIFIERS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")
#: What sentence-transformers does with a model that has no modules, and then unit length. Each has a folder.
USUAL_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def label_count(model: Model) -> int:
    """Return for how many labels a pretrained model's head has an output."""
    layer = source_of(model).label_layer
    return len(model.arrays[f"{layer}.weight"]) if layer else 0


class PretrainedHead(Head):
    """The head of a pretrained model, which is replaced by building another of its architecture's classes."""

    @property
    def _source(self) -> Pretrained:
        return source_of(self.model)

    @property
    def is_text_encoder(self) -> bool:
        """Whether the model can embed a text. One whose head only fills in masks can, since that head is taken off."""
        inputs = self.model.inputs
        reads_text = "input_ids" in inputs and "decoder_input_ids" not in inputs
        return reads_text and self._source.kind in ("base", "encoder", "masked-lm")

    def has_row_scores(self, width: int, name: str | None = None) -> bool:
        return self._source.kind in ROW_HEADS and label_count(self.model) == width

    def has_token_scores(self, width: int) -> bool:
        return self._source.kind == "token-classification" and label_count(self.model) == width

    def for_classes(self, task_config: TaskConfig, keeps: bool, is_multi_label: bool = False) -> ModelWithHead:
        # transformers' name for a sigmoid serves for a reranker's one score too.
        problem = MULTI_LABEL if is_multi_label or task_config.has_one_score else SINGLE_LABEL
        return self._with_classes(self._row_kind, problem, task_config, keeps)

    def for_tags(self, task_config: TaskConfig, keeps: bool) -> ModelWithHead:
        return self._with_classes("token-classification", SINGLE_LABEL, task_config, keeps)

    def for_regression(self, task_config: TaskConfig, keeps: bool, targets: Array) -> ModelWithHead:
        labels = [f"LABEL_{number}" for number in range(targets.shape[1])]
        wanted = self._with_labels(self._row_kind, REGRESSION, labels, task_config, keeps)
        model = with_head(self.model, wanted, self.seed, keeps)
        if keeps:
            return _headed(model)
        bias = f"{source_of(model).label_layer}.bias"
        mean = targets.mean(0, float) if bias in model.arrays else 0
        scale = np.sqrt(np.mean(np.square(targets - mean, dtype=float), axis=0))
        scale = np.where(scale > 0, scale, 1)
        model = with_head(self.model, replace(wanted, output_scale=scale), self.seed, keeps)
        if bias in model.arrays:
            model = model.with_arrays(model.arrays | {bias: read_only((mean / scale).astype(FLOAT32))})
        return _headed(model)

    def for_spans(self) -> ModelWithHead:
        wanted, keeps = self._with_kind("question-answering"), self._source.kind == "question-answering"
        config = {key: value for key, value in wanted.config.items() if key not in OF_CLASSIFIERS}
        model = with_head(self.model, replace(wanted, config=config, output_scale=None), self.seed, keeps)
        return replace(_headed(model), output=SPAN_OUTPUTS[0])

    def for_language(self, kind: HeadKind) -> ModelWithHead:
        return _headed(with_head(self.model, self._with_kind(kind), self.seed, keeps_labels=False))

    def for_embedding(self) -> ModelWithHead:
        if EMBEDDING in self.model.outputs:
            return ModelWithHead(self.model, EMBEDDING, [])
        source = replace(self._source, kind="encoder" if class_for(self._source.config, "encoder") else "base")
        base = with_head(self.model, source, seed=0, keeps_labels=False)
        if "decoder_input_ids" in base.inputs or "input_ids" not in base.inputs:
            raise ModelError("This architecture has no encoder of text by itself. Choose another model.")
        listed = [
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{name}"}
            for number, (name, path) in enumerate(USUAL_MODULES.items())
        ]
        # A decoder's last token is the only one that has seen them all.
        mode = "lasttoken" if architecture_of(source.config).is_decoder_only else "mean"
        pooling = {"word_embedding_dimension": (base.outputs["last_hidden_state"].shape or ())[-1]}
        pooling |= {switch: own_mode == mode for switch, own_mode in SWITCHES.items()}
        files = {MODULES: json.dumps(listed, indent=2).encode(), POOLING_FILE: json.dumps(pooling, indent=2).encode()}
        return ModelWithHead(with_head(self.model, source.with_files(files), seed=0, keeps_labels=False), EMBEDDING, [])

    @property
    def _row_kind(self) -> HeadKind:
        if takes_audio(self.model):
            return "audio-classification"
        return "image-classification" if "pixel_values" in self.model.inputs else "sequence-classification"

    def _with_kind(self, kind: HeadKind) -> Pretrained:
        source = self._source
        if not class_for(source.config, kind):
            classes = architecture_of(source.config).classes(model_type_of(source.config))
            raise ModelError(
                f"This architecture has no head for the task, but only {', '.join(classes)}. Choose another "
                f"{option('task')}."
            )
        of_sentences = (*SENTENCE_FILES, *(f"{place}/config.json" for _, place, _ in modules_of(source)))
        files = {name: content for name, content in source.files.items() if name not in of_sentences}
        return replace(source, kind=kind, files=files)

    def _with_labels(
        self, kind: HeadKind, problem: str, labels: list[str], task_config: TaskConfig, keeps: bool
    ) -> Pretrained:
        wanted = self._with_kind(kind)
        architecture = architecture_of(wanted.config)
        config = architecture.with_labels(wanted.config, labels) | {"problem_type": problem}
        if (text := task_config.text) and architecture.is_decoder_only:
            # transformers finds a row's last token by the config's id alone, so that must be the one that it pads with.
            own = tokenizer_settings_in(tokenizer_files(self.model, None))
            padding = text.following(own, config | {"pad_token_id": None}).special("pad")
            text.specials["pad"] = config["pad_token_id"] = text.special("pad") if padding is None else padding
        return replace(wanted, config=config, output_scale=wanted.output_scale if keeps else None)

    def _with_classes(self, kind: HeadKind, problem: str, task_config: TaskConfig, keeps: bool) -> ModelWithHead:
        labels = task_config.labels[1:] if task_config.has_one_score else task_config.labels
        wanted = self._with_labels(kind, problem, labels, task_config, keeps)
        headed, published = _headed(with_head(self.model, wanted, self.seed, keeps)), label_names(self._source.config)
        if keeps and len(published) > 1 and list(map(label_key, published)) != list(map(label_key, labels)):
            pairs = ", ".join(f"{old} for {new}" for old, new in zip(published, labels, strict=True))
            headed.change = f"The head goes on from its own classes, in their order: {pairs:.200}."
        return headed


def _headed(model: Model) -> ModelWithHead:
    source = source_of(model)
    new = list(source.newly_initialized)
    modules = dict.fromkeys(name.rpartition(".")[0] for name in new)
    change = f"These layers of {class_for(source.config, source.kind)} are newly initialized: {', '.join(modules)}."
    return ModelWithHead(
        model, "logits", list(source.head) if source.label_layer else new, change if modules else None, new
    )
