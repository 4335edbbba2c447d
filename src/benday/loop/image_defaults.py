"""The default learning rate and length of a job on images, which depend on the kind of model.

`benchmarks/defaults.py` has the sweep that they come from.
"""

from benday.models.model import Model
from benday.tasks.task import Defaults

#: Normalizing each batch undoes any drift in the scale of the weights, so such a network stands large steps.
WITH_BATCH_NORM = Defaults(16, 2e-3, 300, 10)
CONVOLUTIONAL = Defaults(16, 1e-4, 300, 10)
TRANSFORMER = Defaults(16, 2e-5, 300, 10)


def image_defaults(model: Model, batch_norm: str) -> Defaults:
    """Return the defaults for this kind of image model. `batch_norm` is the trainer's argument."""
    if model.has_attention:
        return TRANSFORMER
    norms = model.batch_norms()
    uses_batch_statistics = any(norms) if batch_norm == "file" else bool(norms) and batch_norm == "train"
    return WITH_BATCH_NORM if uses_batch_statistics else CONVOLUTIONAL
