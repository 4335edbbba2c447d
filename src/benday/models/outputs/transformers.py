"""A folder that transformers loads, or timm or sentence-transformers for their own models."""

from benday.base.files import PathLike
from benday.models.exporting import OutputFormat, TunedModel, require_base_spared
from benday.models.pretrained.writing import check_checkpoint, source_of, write_checkpoint
from benday.models.rounding import FLOAT_TYPES


class Transformers(OutputFormat):
    name = "transformers"
    dtypes = tuple(FLOAT_TYPES)

    def check(self, tuned: TunedModel, path: PathLike) -> None:
        super().check(tuned, path)
        check_checkpoint(tuned.model, tuned.array_of)
        if (source := source_of(tuned.model)).is_adapter:
            require_base_spared(source.base, path)

    def write(self, tuned: TunedModel, path: PathLike) -> None:
        write_checkpoint(tuned.model, path, tuned.stored_of, tuned.sources, FLOAT_TYPES[self.dtype])
