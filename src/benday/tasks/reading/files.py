"""Which kind of data a source holds."""

import errno
from functools import partial

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.dataset import Dataset
from benday.data.collation.text_inputs import takes_text
from benday.data.finding.source import UNREAD_FORMATS, DataSource
from benday.data.processors.media_files import AUDIO, IMAGES, Media, paths_column
from benday.data.tables.table import ColumnSpec, MissingColumnError
from benday.models.model import Model
from benday.tasks.config.audio import takes_audio
from benday.tasks.config.model_tasks import embeds_images_and_texts
from benday.tasks.reading.arrays import read_arrays
from benday.tasks.reading.audio import read_labelled_audio, suggested_task
from benday.tasks.reading.cached import read_through_cache
from benday.tasks.reading.images import read_image_files, read_images, read_listed_images
from benday.tasks.reading.numbers import read_numbers, require_numbers_model
from benday.tasks.reading.reader import Reader
from benday.tasks.reading.texts import is_table, read_plain_text, read_texts


def takes_images(model: Model) -> bool:
    return _has_planes(model) and not takes_text(model.inputs)


def media_of(model: Model) -> Media | None:
    """Return the kind of file that the model reads one of for each row, if it does."""
    if takes_audio(model):
        return AUDIO
    return IMAGES if takes_images(model) or embeds_images_and_texts(model) else None


def read_examples(reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
    """Read the data as the task needs it. The first data that a reader sees fits its preprocessing."""
    if reader.label and reader.task.is_of_language and not reader.task.data.reads_own_files:
        raise InputError(
            f"The task {reader.task.name} learns from the text itself, so it has no use for {option('label')}. To "
            f"learn {reader.label!r} too, join it to the text in one column."
        )
    read = partial(_read_by_kind, reader, source, with_labels)
    try:
        dataset = read_through_cache(reader, source, read) if with_labels else read()
    except OSError as error:
        remedy = "Free some space, or set BENDAY_CACHE_DIR" if error.errno == errno.ENOSPC else "Check the files"
        raise InputError(f"{source.name} cannot be read: {error.strerror or error}. {remedy}.") from error
    if reader.language and reader.task.name != "transcribe":
        raise InputError(f"{option('language')} is for the task transcribe. Leave it out.")
    reader.is_fitted = True
    return dataset


def read_for_training(reader: Reader, source: DataSource) -> Dataset:
    """Read the data with its labels, or with a teacher's outputs."""
    if teacher := reader.task.data.teacher:
        return reader.task.data.taught_examples(reader, source, teacher)
    return read_examples(reader, source, with_labels=True)


def read_labelled_or_not(reader: Reader, source: DataSource) -> tuple[Dataset, bool]:
    """Read the data, and return it with whether it has labels."""
    is_plain_folder = source.is_folder and not any(path.is_dir() for path in source.paths[0].iterdir())
    if not is_plain_folder:
        try:
            return read_examples(reader, source, with_labels=True), True
        except MissingColumnError:
            if reader.label or len(reader.texts_named) > 2:
                raise
    reader.skips_empty_rows = True
    reader.notes.append(f"{source.name} has no labels, so the teacher's outputs stand in for them.")
    return read_examples(reader, source, with_labels=False), False


def _read_by_kind(reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
    if not source.is_arrays and (takes_audio(reader.model) or reader.task.name == "transcribe"):
        return _read_sound(reader, source, with_labels)
    if not source.is_arrays and embeds_images_and_texts(reader.model):
        return reader.task.data.examples(reader, source, with_labels)
    if source.is_folder:
        return read_images(reader, source.paths[0], with_labels)
    if source.is_arrays:
        return read_arrays(reader, source, with_labels)
    if source.suffix in UNREAD_FORMATS and not source.is_surely_table:
        raise InputError(
            f"{source.name} is in a format that Benday does not read. Unpack it, or save it as CSV, JSON or Parquet."
        )
    if reader.task.data.reads_own_files:
        return reader.task.data.examples(reader, source, with_labels)
    may_be_image = not with_labels and not source.is_surely_table and source.suffix != ".txt"
    if may_be_image and (reader.task_config.image or takes_images(reader.model)):
        return read_image_files(reader, source)
    if is_table(reader, source, with_labels):
        return (read_texts if takes_text(reader.model.inputs) else _read_rows)(reader, source, with_labels)
    return read_plain_text(reader, source, with_labels)


def _read_sound(reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
    if with_labels and not reader.task.name:
        reader.choose(suggested_task(reader, source))
        reader.notes.append(f"Going by the data, the task is {reader.task.name}. Give {option('task')} for another.")
    if reader.task.name == "transcribe":
        return reader.task.data.examples(reader, source, with_labels)
    if reader.task.is_of_language or reader.task.data.reads_own_files:
        raise InputError(
            f"The task {reader.task.name} is not for sound. Give {option('task', 'transcribe')} or classify."
        )
    return read_labelled_audio(reader, source, with_labels)


def _read_rows(reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
    """Read a table of numbers, or of the paths of images."""
    require_numbers_model(reader)
    known = (
        [] if with_labels and not reader.is_fitted else [ColumnSpec((column,)) for column in reader.task_config.columns]
    )
    table, labels = reader.labelled_table(source, known, with_labels)
    if _has_planes(reader.model) and (place := paths_column(table, reader.label_columns, IMAGES)) is not None:
        return read_listed_images(reader, source, table, place, labels)
    return read_numbers(reader, table, labels)


def _has_planes(model: Model) -> bool:
    return any(len(signature.shape or ()) == 4 for signature in model.inputs.values())
