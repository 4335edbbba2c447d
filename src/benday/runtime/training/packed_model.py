"""How a job asks a trainer for sequence packing."""

from benday.models.model import Model, document_of
from benday.models.pretrained.packing import Packer


class PackedModel(Model):
    """A model whose trainer takes padded batches, and runs them through the packer's form of the model."""

    def __init__(self, model: Model, packer: Packer) -> None:
        super().__init__(document_of(model))
        self.packer = packer
