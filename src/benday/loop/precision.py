"""The precision of a job that names none."""

from benday.base.system import bfloat16_method
from benday.data.collation.answers import PromptDataset
from benday.data.collation.files import FileDataset
from benday.data.collation.groups import GroupDataset
from benday.data.collation.texts import TextDataset
from benday.distributed.replicas import Replicas
from benday.models.model import Model
from benday.models.pretrained.origin import as_pretrained
from benday.models.pretrained.registry import architecture_of
from benday.models.pretrained.writing import source_of
from benday.runtime.machine import Machine
from benday.tasks.jobs.preparing import Job, setup_of

#: A smaller model's time does not go to its matrix products.
FEWEST_WEIGHTS = 4_000_000


def usual_precision(job: Job, device: str, replicas: Replicas | None, earlier: str | None = None) -> str:
    """Return a 16-bit type for a large model of texts, images or sound, where that is faster, and else float32.

    Regression and tables of numbers may need more than three digits.

    Where the hardware decides, a stopped run's `earlier` choice stands, so that it can resume on other hardware.
    """
    setup, weights = setup_of(job), job.model.arrays.values()
    suits = (
        isinstance(setup.training, TextDataset | GroupDataset | PromptDataset | FileDataset)
        and not setup.task.needs_float32
    )
    is_large = sum(weight.size for weight in weights) >= FEWEST_WEIGHTS
    chosen = "float32"
    if setup.task.name and suits and is_large:
        chosen = earlier or _fastest(job.model, device, replicas)
    return chosen if not replicas or set(replicas.agree(chosen)) == {chosen} else "float32"


def _fastest(model: Model, device: str, replicas: Replicas | None) -> str:
    """Return the fastest type that this rank's device has, and that is safe for the model."""
    if device == "cpu":
        return "float32" if bfloat16_method() == "widening" else "bfloat16"
    card = Machine(device).card(replicas)
    if not card or card.low_precision == "bfloat16":
        return "bfloat16"
    modules = as_pretrained(model)
    return "float32" if modules and architecture_of(source_of(modules).config).overflows_float16 else "float16"
