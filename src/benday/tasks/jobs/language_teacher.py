"""The teacher of a language model. It gives the features before its output head, since logits would be far larger."""

import hashlib
from collections.abc import Mapping

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import ModelError, NonFiniteError
from benday.base.options import option
from benday.data.caching.features import FeatureStore
from benday.data.processors.text import TextSettings
from benday.ir.types import FLOAT32, Array
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.heads import CausalLM
from benday.tasks.jobs.teacher import Teacher
from benday.training.losses.distillation import TEACHER, TEACHER_HEAD

#: The features of rows that have been seen are kept on the disk, up to so many bytes.
MOST_STORED_BYTES = 8 << 30


class LanguageTeacher:
    """Adds the teacher's features and output head to the batches of a student with the same vocabulary."""

    def __init__(self, teacher: Teacher, student: TextSettings) -> None:
        model = teacher.model
        if not isinstance(model, ModuleModel) or not isinstance(module := model.traced.module, CausalLM):
            raise ModelError(
                f"The {option('teacher')} of a language model must be a causal language model too. Give its "
                "checkpoint, adapter or GGUF file."
            )
        teacher.require_vocabulary_of(student)
        merged, head = model.merged_weights(model.arrays.__getitem__), model.output_head("logits")
        if head is None or merged.unmerged:
            raise ModelError("The teacher's output head has an adapter. Merge that into it first.")
        name = head.weight if head.weight in merged.shapes else "lm_head.weight"
        self.head = np.divide(merged(name), module.logits_scaling, dtype=FLOAT32)
        self.cap, self.digest = module.cap, teacher.digest
        self._features, self._inputs = module.prefix, model.inputs
        self._runner = Runner(model, outputs=[self._features], device=teacher.device)
        self._stored = FeatureStore(MOST_STORED_BYTES)  # by the hash of a row's tokens

    def fit_to(self, logits: int) -> None:
        """Leave out the head's last rows if the student has fewer logits. Those only pad the vocabulary."""
        if logits > len(self.head):
            raise ModelError(f"The model has {logits:,} logits, and the teacher {len(self.head):,}. Choose another.")
        self.head = self.head[:logits]

    def added_to(self, batch: Mapping[str, Array]) -> dict[str, Array]:
        ids, lengths = batch["input_ids"], batch["attention_mask"].sum(1).tolist()
        keys = [hashlib.sha256(row[:length].tobytes()).digest() for row, length in zip(ids, lengths, strict=True)]
        if all(key in self._stored for key in keys):
            features = np.zeros((*ids.shape, self.head.shape[1]), FLOAT32)
            for row, length, key in zip(features, lengths, keys, strict=True):
                row[:length] = self._stored[key]
        else:
            features = self._runner.run({name: batch[name] for name in self._inputs})[self._features]
            features = np.where(batch["attention_mask"][..., None], features, 0).astype(FLOAT32, copy=False)
            if not np.isfinite(features).all():
                raise NonFiniteError("The teacher's outputs are not finite. Check it.")
            for row, length, key in zip(features, lengths, keys, strict=True):
                self._stored.add(key, row[:length])
        return {**batch, TEACHER: features, TEACHER_HEAD: self.head}
