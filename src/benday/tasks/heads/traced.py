"""The head of a module that a user has written. If it does not fit the task, the module's ONNX graph gets another."""

from benday.formats.pretrained import HeadKind
from benday.ir.types import Array
from benday.models.model import Model
from benday.models.onnx.model import OnnxModel
from benday.tasks.config.task_config import Description
from benday.tasks.heads.head import EMBEDDING, Head, Headed
from benday.tasks.heads.onnx import OnnxHead


def as_graph(model: Model) -> OnnxModel:
    return OnnxModel(model.to_onnx(must_train=True))


class TracedHead(Head):
    def _of_graph(self) -> OnnxHead:
        return OnnxHead(as_graph(self.model), self.sample, self.seed)

    def _kept(self) -> Headed:
        layer = self.model.output_head(self.output)
        module = layer.weight.rpartition(".")[0] if layer else None
        names = [name for name in self.model.parameter_names if name.rpartition(".")[0] == module]
        return Headed(self.model, self.output, names)

    def for_classes(self, described: Description, keeps: bool, is_multi_label: bool = False) -> Headed:
        return self._kept() if keeps else self._of_graph().for_classes(described, keeps, is_multi_label)

    def for_regression(self, described: Description, keeps: bool, targets: Array) -> Headed:
        return self._kept() if keeps else self._of_graph().for_regression(described, keeps, targets)

    def for_tags(self, described: Description, keeps: bool) -> Headed:
        return self._kept() if keeps else self._of_graph().for_tags(described, keeps)

    def for_language(self, kind: HeadKind) -> Headed:
        if not self.gives_features and self.shape_of(self.logits)[:-1] == self.sample["labels"].shape:
            return Headed(self.model, self.logits, [])
        return self._of_graph().for_language(kind)

    def for_embedding(self) -> Headed:
        return (
            Headed(self.model, EMBEDDING, []) if EMBEDDING in self.model.outputs else self._of_graph().for_embedding()
        )
