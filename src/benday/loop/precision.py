"""The precision of a job that names none."""

from benday.base.system import bfloat16_method
from benday.data.collation.answers import PromptDataset
from benday.data.collation.files import FileDataset
from benday.data.collation.groups import GroupDataset
from benday.data.collation.texts import TextDataset
from benday.distributed.replicas import Replicas
from benday.runtime.training.settings import Precision
from benday.tasks.jobs.preparing import Job, setup_of

#: A smaller model's time does not go to its matrix products.
FEWEST_WEIGHTS = 4_000_000


def usual_precision(job: Job, device: str, replicas: Replicas | None, earlier: str | None = None) -> Precision:
    """Return bfloat16 for a large model of texts, images or sound, where that is faster, and else float32.

    Regression and tables of numbers may need more than three digits, and a GPU's gain is unmeasured.

    Where the processor decides, a stopped run's `earlier` choice stands, so that it can resume on another.
    """
    setup, weights = setup_of(job), job.model.arrays.values()
    suits = (
        isinstance(setup.training, TextDataset | GroupDataset | PromptDataset | FileDataset)
        and not setup.task.needs_float32
    )
    is_large = sum(weight.size for weight in weights) >= FEWEST_WEIGHTS
    gains = earlier == "bfloat16" if earlier else device == "cpu" and bfloat16_method() != "widening"
    is_wanted = bool(setup.task.name and suits and is_large and gains)
    return "bfloat16" if all(replicas.agree(is_wanted) if replicas else [is_wanted]) else "float32"
