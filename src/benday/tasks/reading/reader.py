"""What reading any file needs: the options, and the preprocessing that is fitted to the first file for later ones."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from benday.base.errors import InputError, ModelError
from benday.base.files import PathLike
from benday.base.names import fresh_name
from benday.base.options import option
from benday.base.progress import activity
from benday.data.collation.dataset import Dataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.targets import DECODER_IDS
from benday.data.collation.text_inputs import TextInputs
from benday.data.collation.texts import TOKEN_LABELS, TOKENS, TextDataset
from benday.data.finding.source import DataSource
from benday.data.processors.text import TextSettings
from benday.data.tables.cells import INDEX_COLUMNS
from benday.data.tables.columns import in_chunks
from benday.data.tables.decoding import TextFile
from benday.data.tables.formats import ReadOptions
from benday.data.tables.nested import unpack_nested
from benday.data.tables.table import ColumnSpec, FileCell, Table, exact_text
from benday.data.tables.writing import as_given
from benday.ir.types import Array
from benday.models.model import Model
from benday.runtime.training.settings import Names
from benday.tasks.catalog import all_tasks, task_of
from benday.tasks.config.processors import text_settings, tuned_columns
from benday.tasks.config.prompting import prompted_rows, prompting_of
from benday.tasks.config.task_config import Prompting, TaskConfig
from benday.tasks.reading.missing_columns import showing_command
from benday.tasks.reading.padding import can_pad_left
from benday.tasks.task import Task

LABELS = "label", "labels"
PREDICTED = "prediction", "prediction_0", "embeddings"


def _distinct(given: Names | None, argument: str) -> list[str]:
    names = [given] if isinstance(given, str) else list(given or ())
    if len({name.strip().casefold() for name in names}) < len(names):
        raise InputError(f"{argument} names a column twice, in {names}. Give each once.")
    return list(filter(None, names))


def _shown_text(cell: str) -> str:
    return str(cell) if isinstance(cell, FileCell) else exact_text(cell)


@dataclass
class Reader:
    """The options and state for reading one job's files.

    The first file fits the task config, and later ones follow it.
    """

    model: Model
    task_config: TaskConfig

    text: Names | None = None
    label: Names | None = None
    tokenizer: PathLike | None = None
    max_length: int | None = None
    image_size: int | None = None
    encoding: str | None = None
    chat_template_kwargs: Mapping[str, Any] | str | None = None
    language: str | None = None
    skips_empty_rows: bool = False  # as training does, even where it reads no labels
    notes: list[str] = field(default_factory=list)
    #: What identifies each row of the last file, to be written beside its prediction.
    shown: dict[str, Sequence[Any]] = field(default_factory=dict)
    is_fitted: bool = False
    task: Task = field(init=False)
    text_inputs: TextInputs | None = None  # if the task itself feeds some inputs
    _has_read_text: bool = False
    _has_text_settings: bool = False
    _can_pad_left: bool | None = None  # until the model has been tried
    reads_all_arrays: bool = False  # of a .npz file, for a loss of the user's
    row_sizes: dict[str, int] = field(default_factory=dict)  # of the first .npz file

    def __post_init__(self) -> None:
        self.task = task_of(self.task_config, self.model)
        self.texts_named = _distinct(self.text, option("text"))
        self.labels_named = _distinct(self.label, option("label"))
        if len(self.texts_named) > (most := self.task.data_class.most_text_columns):
            raise InputError(
                f"{option('text')} is given {len(self.texts_named)} times. Name at most {most} columns of text."
            )

    def choose(self, name: str) -> None:
        """Set the task, for data that was given with none."""
        if self.is_fitted:
            raise InputError(
                f"Without a task, arrays are fed as they are. Validate on a .npz file too, or give {option('task')}."
            )

        self.task_config.name = name
        earlier, self.task = self.task.data, task_of(self.task_config, self.model)
        self.task.data.options, self.task.data.device = earlier.options, earlier.device

    def note_unused_options(self) -> None:
        """Add a note about any options that the data had no use for. Call it after the last file."""
        task_config, has_text = self.task_config, self._has_read_text
        given = {
            option("text"): (self.text, has_text and (task_config.text or self.task.data.reads_own_files)),
            option("label"): (self.label, has_text),
            option("tokenizer"): (self.tokenizer, task_config.text),
            option("max_length"): (self.max_length, task_config.text),
            option("image_size"): (self.image_size, task_config.image or self.task.data.has_images),
            option("encoding"): (self.encoding, has_text),
        }
        if unused := [name for name, (value, is_used) in given.items() if value and not is_used]:
            self.notes.append(f"This data has no use for {' or '.join(unused)}.")

    def settings(self) -> TextSettings:
        """Return the tokenizer and its settings. The first call builds them, and stores them in the task config."""
        stored = self.task_config.text
        if not stored or not (self.is_fitted or self._has_text_settings):
            self._has_text_settings = True
            stored = text_settings(self.model, stored, self.tokenizer, self.max_length, self.task.data.usual_length)
        self.task_config.text = stored
        return stored

    def text_file(self, path: Path) -> TextFile:
        self._has_read_text = True
        return TextFile(path, self.encoding, self.notes)

    def table(self, source: DataSource, wanted: list[ColumnSpec], with_labels: bool) -> Table:
        """Read a table, with a column for each dotted name among the options and the `wanted` columns."""
        keeps_empty = not with_labels and not self.skips_empty_rows
        table = source.table(ReadOptions(wanted, self.encoding, self.notes, keeps_empty=keeps_empty))
        self._has_read_text = True
        if table.separator and any(name in PREDICTED for name in table.header):  # so `benday run` wrote it
            table.header = list(map(as_given, table.header))
            table.columns = [table.new_column(map(as_given, cells)) for cells in table.columns]
        if not with_labels:
            taken: set[str] = set()
            self.shown = {
                fresh_name(name, taken): table.new_column(map(_shown_text, cells))
                for name, cells in zip(table.header, table.columns, strict=True)
            }
        named = (*self.texts_named, *self.labels_named, *(tuned_columns(self.model, self.task_config.text) or ()))
        unpack_nested(table, [*named, *(name for column in wanted for name in column.names)])
        return table

    def note_unread(self, table: Table, places: Collection[int]) -> None:
        others = (name for place, name in enumerate(table.header) if place not in places and any(table.columns[place]))
        if unread := [name for name in others if name.lower() not in INDEX_COLUMNS]:
            self.notes.append(f"Left out the columns {unread!r:.200} of {table.name}.")

    def labelled_table(
        self, source: DataSource, wanted: list[ColumnSpec], with_labels: bool
    ) -> tuple[Table, dict[str, Array]]:
        """Read a table, and return it with its labels if the task has any."""
        has_labels = with_labels and not self.task.is_of_language
        by_option = {"text": wanted[0]} if wanted and wanted[0].option else {}
        if has_labels:
            by_option["label"] = self.label_columns[0]
        with showing_command(by_option if with_labels else {}, has_task=bool(self.task.name) or not with_labels):
            table = self.table(source, [*wanted, *self.label_columns * has_labels], with_labels)
            for column in by_option.values():
                table.find(column)
        if not has_labels:
            return table, {}
        place, *more = places = list(map(table.find, self.label_columns))
        if not self.is_fitted:
            is_usual = not more and table.header[place].casefold() in LABELS
            self.task_config.label_columns = [] if is_usual else [table.header[place] for place in places]
        if more and not self.task.name:
            raise InputError(
                f"Several columns of labels may be flags or regression targets. Give {option('task', 'multi-label')} "
                "or regress."
            )
        if more:
            return table, {"labels": self.task.data.labels_in_columns(table, places, self.model)}
        cells = table.column(place, may_be_empty=self.task.data.takes_sets)
        if not self.task.name:
            self.choose(next(name for name, task in all_tasks().items() if task.data_class.is_suggested_by(cells)))
            listed = ", ".join(all_tasks())
            self.notes.append(
                f"Going by the labels, the task is {self.task.name}. Give {option('task')} to choose from {listed}."
            )
        return table, {"labels": self.task.data.labels_in_table(table, place, self.model)}

    @property
    def label_columns(self) -> list[ColumnSpec]:
        earlier = self.task_config.label_columns if self.is_fitted else []
        if self.labels_named or len(earlier) > 1:
            return [ColumnSpec((name,), option("label")) for name in self.labels_named or earlier]
        return [ColumnSpec((*earlier, *LABELS), self._ways_to_name("label"))]

    def _ways_to_name(self, column: str) -> str:
        """Return how a user would choose another column of text or of labels."""
        if self.task.name or self.is_fitted:
            return option(column)
        return f"{option(column)}, give {option('task')} for another kind of data"

    @property
    def text_column(self) -> ColumnSpec:
        earlier = (tuned_columns(self.model, self.task_config.text) or [])[:1]
        return ColumnSpec(
            tuple(self.texts_named[:1]) or (*earlier, "text", "texts", "sentence1"), self._ways_to_name("text")
        )

    def note_cut(self, cut: int, rows: int, kind: str) -> None:
        if cut:
            length = self.settings().max_length
            self.notes.append(f"Cut off {cut:,} of {rows:,} {kind} at {length} tokens ({option('max_length')}).")

    def rows(self, texts: Sequence[str], with_labels: bool, prompting: Prompting | None = None) -> Iterator[Array]:
        """Yield each text's tokens. An embedding model's texts get its own `prompting`, unless another is given."""
        settings, cut = self.settings(), 0
        prompting = prompting or (prompting_of(self.model) if self.task.name in (None, "embed") else None)
        with activity("Tokenizing", len(texts)) as progress:
            for chunk in in_chunks(texts):
                if prompting:
                    rows, count = prompted_rows(prompting, settings, chunk)
                else:
                    rows, count = self.task.data.token_rows(settings, chunk, with_labels)
                cut += count
                yield from rows
                progress.advance(len(chunk))
        self.note_cut(cut, len(texts), "texts")

    def tokens(
        self, name: str, given: Iterable[Array] | RaggedRows, labels: dict[str, Array], with_labels: bool
    ) -> Dataset:
        """Return a dataset of the `given` rows of token ids, which pads them as the model needs."""
        text_inputs, settings = self.text_inputs or TextInputs(self.model.inputs), self.settings()
        # An encoder-decoder's class for classifying makes its decoder's input itself.
        if text_inputs.unknown and not (self.model.head_kind and with_labels and not self.task.is_of_language):
            remedy = f"{option('task', 'seq2seq')}" if DECODER_IDS in text_inputs.unknown else "it a .npz file"
            raise ModelError(f"The model takes {text_inputs.unknown}, which cannot be made from text. Give {remedy}.")
        if not (rows := RaggedRows.of(given)):
            raise InputError(f"{name} holds no text. Check the file.")
        self.require_known(rows)
        labeller = self.task.data.labeller(lambda: settings) if with_labels else None
        # A language task scores each token, and so needs no last one in a known place.
        pads_left = settings.pads_left and not self.task.is_of_language and TOKEN_LABELS not in labels
        if pads_left and self._can_pad_left is None:
            longest = rows[int(rows.lengths.argmax())]
            self._can_pad_left = can_pad_left(self.model, text_inputs, longest, settings.special("pad") or 0)
        pads_left = pads_left and bool(self._can_pad_left)
        return TextDataset(name, {TOKENS: cast(Array, rows), **labels}, text_inputs, settings, labeller, pads_left)

    def require_known(self, rows: RaggedRows) -> None:
        """Refuse token ids beyond the model's embedding table."""
        table = self.model.embedding_table(TextInputs(self.model.inputs).ids)
        largest = rows.largest_id
        if table and largest >= (size := len(self.model.arrays[table])):
            raise InputError(
                f"The tokenizer gives the id {largest}, and the model knows {size} tokens. Give its own tokenizer."
            )
