"""The images of a chat job, and how they reach its model."""

from dataclasses import replace

from benday.api.trainer import parts_of
from benday.generation.image_encoder import ImageEncoder
from benday.models.model import Model
from benday.models.pretrained.vision import image_input_of
from benday.models.pretrained.with_images import with_images
from benday.runtime.machine import Machine
from benday.tasks.config.vision import new_catalog, with_image_size
from benday.tasks.reading.reader import Reader
from benday.tasks.validation.evaluator import Evaluator


class ChatImages:
    """The catalog that all of a job's datasets share, and the `encoder` of a tower that is no part of the step."""

    def __init__(self, reader: Reader, with_labels: bool) -> None:
        data, self._image_size = reader.task.data, reader.image_size
        model = with_image_size(reader.model, self._image_size)
        self.catalog = new_catalog(model, reader.settings())
        is_in_step = data.options.train_vision or image_input_of(model.pretrained) == "tiles"
        self.encoder = (
            ImageEncoder(model, self.catalog, Machine(data.device)) if with_labels and not is_in_step else None
        )

    def model_for(self, model: Model) -> Model:
        """Return the model with the inputs that the job's batches have, and with the job's image processor."""
        return with_images(with_image_size(model, self._image_size), "features" if self.encoder else "tiles")

    def follow(self, evaluator: Evaluator) -> None:
        """Encode the images where and how the trainer computes."""
        if self.encoder:
            engine = parts_of(evaluator.trainer).step.engine
            self.encoder.compute_on(
                replace(evaluator.settings.machine, threads=engine.compiler.backend.threads), engine
            )
