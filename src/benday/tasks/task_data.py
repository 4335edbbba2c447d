"""How a task reads its examples and labels."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.dataset import Dataset
from benday.data.collation.texts import Labeller
from benday.data.finding.source import DataSource
from benday.data.processors.text import TextSettings
from benday.data.tables.table import Table
from benday.ir.types import Array
from benday.models.model import Model
from benday.tasks.config.task_config import Prompting, TaskConfig
from benday.tasks.task_options import TaskOptions

if TYPE_CHECKING:
    from benday.tasks.jobs.teacher import Teacher
    from benday.tasks.reading.reader import Reader


class TaskData:
    """A subclass overrides the methods for the kinds of file that its task takes."""

    reads_folders: ClassVar[bool] = False
    takes_sets: ClassVar[bool] = False  # a row may have several labels, or none
    reads_own_files: ClassVar[bool] = False  # `examples` reads its data, unless that is arrays or images
    is_stratified: ClassVar[bool] = False  # the validation rows have each class's share
    most_text_columns: ClassVar[int] = 2  # that --text may name
    usual_length: ClassVar[int] = 256  # tokens in a row
    most_validation_rows: ClassVar[int] = 2000  # more would cost time after each epoch, and say little more

    def __init__(self, task_config: TaskConfig) -> None:
        self.task_config = task_config
        #: The first file fixes the classes, and later ones follow it.
        self.is_fitted = False
        #: The device on which the model may be tried on a few rows.
        self.device = "cpu"
        self.options = TaskOptions()
        self.teacher: Teacher | None = None
        #: Whether its rows name images, which no cache of tokens knows of.
        self.has_images = False

    @classmethod
    def is_suggested_by(cls, labels: Sequence[str]) -> bool:
        """Return whether a table with these labels means this task, if none is given."""
        return False

    def examples(self, reader: "Reader", source: DataSource, with_labels: bool) -> Dataset:
        """Read the data. A task that sets `reads_own_files` has this."""
        raise NotImplementedError

    def taught_examples(self, reader: "Reader", source: DataSource, teacher: "Teacher") -> Dataset:
        """Read data that may have no labels, and add the teacher's outputs. A task that takes a teacher has this."""
        raise NotImplementedError

    def labels_in_table(self, table: Table, place: int, model: Model) -> Array:
        raise NotImplementedError

    def labels_in_columns(self, table: Table, places: list[int], model: Model) -> Array:
        """Return the labels from several columns, when --label is given more than once. By default that is refused."""
        raise InputError(
            f"The task {self.task_config.name} takes one {option('label')}. Choose one, or give "
            f"{option('task', 'multi-label')} or regress."
        )

    def labels_in_folder(self, folder: Path, images: list[Path], model: Model) -> Array:
        raise NotImplementedError

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        if "labels" not in dataset.arrays:
            raise InputError(f"{dataset.name} needs an array 'labels' with one entry for each row. Add it.")
        return dataset.arrays["labels"]

    def labeller(self, settings: Callable[[], TextSettings]) -> Labeller | None:
        """Return what makes labels out of the tokens themselves, for data that has none."""
        return None

    def token_rows(self, settings: TextSettings, texts: Sequence[str], trains: bool) -> tuple[list[Array], int]:
        """Return a row of ids for each text, and how many were cut off."""
        return settings.rows(texts)

    def prompting(self, model: Model) -> Prompting | None:
        """Return what is made of a text before it is tokenized, for the tuned model to record."""
        return None

    def notes(self, training: Dataset) -> list[str]:
        """Return what to tell the user about the training data, such as its classes."""
        return []

    def weigh_classes(self, training: Dataset, model: Model, has_validation: bool) -> list[str]:
        """Have the loss make up for rare classes, if it can and there are any, and say so."""
        return []
