"""Sound: a table of its files, a folder for each class, or files by name."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.base.progress import activity
from benday.data.collation.audio import SAMPLES, AudioDataset
from benday.data.collation.files import PATHS
from benday.data.finding.media_folders import metadata_in
from benday.data.finding.source import DataSource
from benday.data.processors.audio import AudioSettings
from benday.data.processors.audio_files import AUDIO_SUFFIXES, AudioError, is_silent, read_audio
from benday.data.processors.image import decoders
from benday.data.processors.media_files import AUDIO, find_files, listed_files, paths_column
from benday.data.tables.table import ColumnSpec, FileCell, Table
from benday.tasks.config.audio import audio_settings
from benday.tasks.reading.reader import LABELS, Reader

TRANSCRIPTS = ("text", "sentence", "transcription", "transcript")
AUDIO_COLUMNS = ColumnSpec(("audio", "file_name", "path", "file"))
MOST_FAULTS_SHOWN = 5


class Clips(NamedTuple):
    """Sound files, and the table that lists them if one does."""

    name: str
    paths: Sequence[Path]
    table: Table | None = None
    place: int = 0  # of the table's column with the files

    def name_of(self, row: int) -> str:
        if self.table is None:
            return repr(str(self.paths[row]))
        cell = self.table.columns[self.place][row]
        return f"The sound {'' if isinstance(cell, FileCell) else f'{cell!r:.200} '}on {self.table.place_of(row)}"


def is_sound(source: DataSource) -> bool:
    """Return whether the source is sound files or a folder of them, and so no table."""
    return source.is_folder or source.suffix in AUDIO_SUFFIXES


def with_metadata(source: DataSource) -> DataSource:
    """Return a folder's table of metadata if it has one, and any other source as it is."""
    table = metadata_in(source.paths[0]) if source.is_folder else None
    return DataSource.of_path(table) if table else source


def named_clips(reader: Reader, source: DataSource) -> Clips:
    """Return the files of a folder, or those that are named one by one."""
    first = source.paths[0]
    paths = find_files(first, reader.notes, AUDIO) if source.is_folder else list(source.paths)
    shown = [path.relative_to(first) for path in paths] if source.is_folder else paths
    reader.shown = {"file": [path.as_posix() for path in shown]}
    return Clips(source.name, paths)


def listed_clips(source: DataSource, table: Table, others: list[ColumnSpec]) -> Clips:
    """Return the files in a table. The `others` are its columns of labels or transcripts."""
    if (place := paths_column(table, others, AUDIO)) is None:
        raise InputError(f"{table.name} has no column of sound files, but {table.header!r:.200}. Call it 'audio'.")
    return Clips(table.name, listed_files(table, place, source.folders), table, place)


def _sample_count(path: Path, settings: AudioSettings, refuses_silence: bool) -> int | AudioError:
    try:
        samples = read_audio(path, settings.rate, settings.most_seconds)
    except AudioError as error:
        return error
    if len(samples) < settings.fewest_samples:
        return AudioError(str(path), f"has only {len(samples)} samples, too few for the model. Remove it")
    if refuses_silence and is_silent(samples):
        return AudioError(str(path), "is silent. Record it again, or remove it")
    return len(samples)


def checked_dataset(clips: Clips, settings: AudioSettings, with_labels: bool) -> AudioDataset:
    """Decode every clip, and name those that are damaged, too long or, if they have labels, silent."""
    counts = []
    with activity("Checking the sound", len(clips.paths)) as bar, decoders() as pool:
        for count in pool.map(lambda path: _sample_count(path, settings, with_labels), clips.paths):
            counts.append(count)
            bar.advance()
    faults = [(row, fault) for row, fault in enumerate(counts) if isinstance(fault, AudioError)]
    if faults:
        lines = [f"{clips.name_of(row)} {fault.problem}." for row, fault in faults[:MOST_FAULTS_SHOWN]]
        more = len(faults) - len(lines)
        raise InputError("\n".join(lines) + (f"\n{more:,} more clips cannot be used either." if more else ""))
    return AudioDataset(clips.name, {PATHS: np.fromiter(clips.paths, object), SAMPLES: np.array(counts)}, settings)


def suggested_task(reader: Reader, source: DataSource) -> str:
    """Return the task for data that was given with none: transcribe, unless it has classes and no transcripts."""
    if reader.text or reader.language:
        return "transcribe"
    if is_sound(source := with_metadata(source)) or reader.label:
        return "classify"
    header = reader.table(source, [AUDIO_COLUMNS], with_labels=True).header
    has_classes, has_texts = (ColumnSpec(names).places(header) for names in (LABELS, TRANSCRIPTS))
    return "classify" if has_classes and not has_texts else "transcribe"


def read_labelled_audio(reader: Reader, source: DataSource, with_labels: bool) -> AudioDataset:
    """Read clips for a task that has labels for each."""
    labels = {}
    if is_sound(source):
        clips = named_clips(reader, source)
        if with_labels and not (source.is_folder and reader.task.data.reads_folders):
            raise InputError(
                f"{source.name} has no labels. Give a table of paths and labels or, for {option('task', 'classify')}, "
                "a folder for each class."
            )
        if with_labels:
            labels["labels"] = reader.task.data.labels_in_folder(source.paths[0], list(clips.paths), reader.model)
    else:
        table, labels = reader.labelled_table(source, [], with_labels)
        clips = listed_clips(source, table, reader.label_columns)
        if with_labels:
            reader.note_unread(table, [clips.place, *map(table.find, reader.label_columns)])
    dataset = checked_dataset(clips, audio_settings(reader.model), with_labels)
    dataset.arrays |= labels
    return dataset
