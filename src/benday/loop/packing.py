"""Whether a job packs its rows end to end."""

from typing import NamedTuple

from benday.data.dataset import Dataset
from benday.data.texts import TextDataset
from benday.models.model import document_of
from benday.models.pretrained.packing import Packer
from benday.runtime.training.settings import TrainerSettings
from benday.tasks.preparing import Job, setup_of
from benday.training.losses import ClassLoss, Loss

#: Packed rows cost a little more in attention, so they must save this share of the tokens, or a compile.
LEAST_SAVING = 0.05


class Feeding(NamedTuple):
    training: Dataset
    validation: Dataset | None
    packer: Packer | None = None


def feeding_of(job: Job, settings: TrainerSettings, size: int, ranks: int, passes: float) -> Feeding:
    """Micro-batches and outputs by name go by padded rows. A GPU's attention does not skip other rows' keys."""
    setup, loss = setup_of(job), job.loss
    padded, datasets = Feeding(setup.training, setup.validation), filter(None, (setup.training, setup.validation))
    texts = [each if isinstance(each, TextDataset) and each.can_pack else None for each in datasets]
    is_plain = settings.micro_batches == 1 and not settings.outputs and settings.device == "cpu"
    if not (is_plain and texts[0] and all(texts) and isinstance(loss, Loss) and loss.tensor == "logits"):
        return padded
    # Packing decides which rows share a batch, so it is judged as for one process, whatever the number of ranks.
    alone = texts[0].packed(size, 1, max(passes, 1))
    saves_tokens = alone.computed_tokens(size) < (1 - LEAST_SAVING) * texts[0].computed_tokens(size)
    if not saves_tokens and len(alone.capacities) >= len(texts[0].edges):
        return padded
    training, *held_out = (each.packed(size, ranks, max(passes, 1)) for each in texts if each)
    is_shifted, ignored = (loss.shift, loss.ignore_index) if isinstance(loss, ClassLoss) else (False, None)
    packer = Packer.of(document_of(job.model), is_shifted, ignored or 0)
    if not packer or (packer.is_by_token and ignored is None):
        return padded
    return Feeding(training, next(iter(held_out), None), packer)
