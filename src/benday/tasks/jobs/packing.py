"""Whether a job's rows are packed end to end."""

from benday.data.collation.dataset import Dataset, PackingTraits
from benday.models.model import Model
from benday.models.modules.model import ModuleModel


def packed_if_faster(model: Model, dataset: Dataset, size: int, passes: float, trains: bool = False) -> Dataset:
    """Return the arranged dataset with batches that ask for sequence packing, or as it is if that gains nothing.

    Nothing but the model, the data and the batch size decides, so all ways to run a job have the same batches.
    """
    if not isinstance(model, ModuleModel) or not model.can_pack:
        return dataset
    traits = PackingTraits(model.pads_attention, model.can_share_prefixes(is_training=trains))
    return dataset.packed(size, max(passes, 1), traits) or dataset
