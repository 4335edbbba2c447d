"""A folder of LoRA adapters that PEFT loads onto their base."""

from benday.base.files import PathLike
from benday.models.exporting import OutputFormat, TunedModel, require_base_spared
from benday.models.pretrained.peft_writing import check_adapter, write_adapter
from benday.models.pretrained.writing import source_of
from benday.models.rounding import FLOAT_TYPES


class Peft(OutputFormat):
    name = "peft"
    dtypes = tuple(FLOAT_TYPES)

    def check(self, tuned: TunedModel, path: PathLike) -> None:
        super().check(tuned, path)
        check_adapter(tuned.model, tuned.changeable)
        require_base_spared(source_of(tuned.model).base, path)

    def write(self, tuned: TunedModel, path: PathLike) -> None:
        write_adapter(tuned.model, path, tuned.stored_of, tuned.changeable, FLOAT_TYPES[self.dtype])
