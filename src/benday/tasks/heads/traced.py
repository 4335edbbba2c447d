"""The head of a module that a user has written. If it does not fit the task, the module's ONNX graph gets another."""

from benday.formats.pretrained import HeadKind
from benday.ir.types import Array
from benday.models.model import Model
from benday.models.onnx.model import OnnxModel
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.heads.head import EMBEDDING, Head, ModelWithHead
from benday.tasks.heads.onnx import OnnxHead


def as_graph(model: Model) -> OnnxModel:
    return OnnxModel(model.to_onnx(must_train=True))


class TracedHead(Head):
    """The head of a user's traced module. Where it does not fit the task, an `OnnxHead` replaces it."""

    def _of_graph(self) -> OnnxHead:
        return OnnxHead(as_graph(self.model), self.sample, self.seed)

    def _kept(self) -> ModelWithHead:
        layer = self.model.output_head(self.output)
        module = layer.weight.rpartition(".")[0] if layer else None
        names = [name for name in self.model.parameter_names if name.rpartition(".")[0] == module]
        return ModelWithHead(self.model, self.output, names)

    def for_classes(self, task_config: TaskConfig, keeps: bool, is_multi_label: bool = False) -> ModelWithHead:
        return self._kept() if keeps else self._of_graph().for_classes(task_config, keeps, is_multi_label)

    def for_regression(self, task_config: TaskConfig, keeps: bool, targets: Array) -> ModelWithHead:
        return self._kept() if keeps else self._of_graph().for_regression(task_config, keeps, targets)

    def for_tags(self, task_config: TaskConfig, keeps: bool) -> ModelWithHead:
        return self._kept() if keeps else self._of_graph().for_tags(task_config, keeps)

    def for_language(self, kind: HeadKind) -> ModelWithHead:
        if not self.gives_features and self.shape_of(self.logits)[:-1] == self.sample["labels"].shape:
            return ModelWithHead(self.model, self.logits, [])
        return self._of_graph().for_language(kind)

    def for_embedding(self) -> ModelWithHead:
        return (
            ModelWithHead(self.model, EMBEDDING, [])
            if EMBEDDING in self.model.outputs
            else self._of_graph().for_embedding()
        )
