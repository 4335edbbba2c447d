"""Group relative policy optimization: of several sampled answers to a prompt, the better ones are to gain."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from functools import cached_property
from typing import Any, cast

import numpy as np

from benday.api.trainer import Trainer
from benday.base.arguments import whole_number
from benday.base.errors import InputError
from benday.base.options import option
from benday.base.progress import activity
from benday.data.chat.rows import RowEncoder
from benday.data.collation.answers import CELLS, PLACE, PromptDataset
from benday.data.collation.dataset import Dataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.text_inputs import TextInputs
from benday.data.collation.texts import TOKENS
from benday.data.finding.source import DataSource
from benday.data.tables.table import JsonCell, exact_text
from benday.generation.logits_processors import LogitsProcessors
from benday.generation.sampling import Sampling
from benday.ir.types import FLOAT32, Array
from benday.models.model import Model
from benday.tasks.jobs.rewards import COMPLETIONS, PROMPTS, Rewards
from benday.tasks.jobs.text_generator import GREEDY, TextGenerator
from benday.tasks.kinds.dpo import JudgedAnswers, JudgedData
from benday.tasks.metrics.standard import Metrics
from benday.tasks.reading.chat_columns import ChatColumns, read_chat_columns, require_no_unread_context
from benday.tasks.reading.chat_template import template_for
from benday.tasks.reading.reader import Reader
from benday.tasks.task import Defaults, StepBatch
from benday.tasks.task_metrics import TaskMetrics
from benday.tasks.validation.evaluator import Evaluator
from benday.training.losses.objectives import Objective
from benday.training.losses.preferences import ADVANTAGES, GroupRelativePolicy

USUAL_SAMPLES, USUAL_NEW_TOKENS = 8, 256
#: It is added to a group's standard deviation, as in TRL.
DEVIATION_GUARD = 1e-4


def advantages_of(rewards: Array) -> Array:
    """Standardize each row of rewards, which are those of one prompt's answers. Equal ones all get zero."""
    centered = np.where(np.ptp(rewards, axis=1, keepdims=True), rewards - rewards.mean(1, keepdims=True), 0)
    return np.asarray(centered / (rewards.std(1, ddof=1, keepdims=True) + DEVIATION_GUARD), FLOAT32)


def _as_bytes(texts: Iterable[str]) -> Array:
    return cast(Array, RaggedRows.of_texts(texts))


def _arguments_of(columns: ChatColumns, row: int) -> dict[str, Any]:
    """Return what a reward function gets of a row: its prompt, and each other cell by its column's name."""
    table, place = columns.table, columns.layout.prompt
    cells = [column[row] for column in table.columns]
    values = [cell.value if isinstance(cell, JsonCell) else exact_text(cell) for cell in cells]
    others = {name: value for own, (name, value) in enumerate(zip(table.header, values, strict=True)) if own != place}
    return others | {PROMPTS: columns.layout.value(cells[place], place)}


class PromptData(JudgedData):
    """Reads a prompt from each row, and keeps the other columns for the reward functions. It also samples answers."""

    most_validation_rows = 128
    _text_generator: tuple[Trainer, TextGenerator] | None = None

    @cached_property
    def rewards(self) -> Rewards:
        return Rewards(self.options.reward)

    @property
    def samples(self) -> int:
        return USUAL_SAMPLES if self.options.samples is None else whole_number("samples", self.options.samples, 2, 1024)

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        if reader.labels_named:
            raise InputError(f"The task grpo has no use for {option('label')}. The reward function gets every column.")
        given, settings = self.options.max_new_tokens, reader.settings()
        new_tokens = USUAL_NEW_TOKENS if given is None else whole_number("max_new_tokens", given, 1, 2**20)
        columns = read_chat_columns(reader, source, with_labels=False)
        table, reader.shown = columns.table, {}
        require_no_unread_context(table, columns.layout, is_prompt_named=True)
        for place, name in enumerate(table.header):
            if name in (COMPLETIONS, PROMPTS) and place != columns.layout.prompt:
                raise InputError(f"Rename the column {name!r} of {table.name}: a reward gets the {name} by that name.")
        table.column(columns.layout.prompt)  # this refuses an empty prompt
        self.rewards.require_arguments(list(_arguments_of(columns, 0)))
        template = template_for(reader, columns, reader.chat_template_kwargs)
        if not reader.is_fitted or not settings.chat:
            settings.chat = asdict(template)
        encoder = RowEncoder(columns.layout, template, settings)

        def prompt(row: int) -> Array:
            with columns.naming_row(row):
                if len(ids := encoder.prompt(columns.cells(row))) + new_tokens > settings.max_length:
                    raise InputError(
                        f"The prompt has {len(ids):,} tokens, which leaves no room for {new_tokens:,} more. Raise "
                        f"{option('max_length')}, or lower {option('max_new_tokens')}."
                    )
            return ids

        rows = range(len(table))
        reader.require_known(prompts := RaggedRows.of(map(prompt, rows)))
        arrays = {TOKENS: cast(Array, prompts), PLACE: _as_bytes(map(table.place_of, rows))}
        arrays[CELLS] = _as_bytes(json.dumps(_arguments_of(columns, row), default=str) for row in rows)
        text_inputs = TextInputs(reader.model.inputs)
        return PromptDataset(table.name, arrays, text_inputs, settings.special("pad") or 0, self.samples, new_tokens)

    def _generator_for(self, trainer: Trainer) -> TextGenerator:
        """Return a generator with the trainer's present weights. It keeps its compiled steps from call to call."""
        assert self.task_config.text is not None
        owner, text_generator = self._text_generator or (None, None)
        if owner is not trainer or not text_generator or not text_generator.follow(trainer):
            text_generator = TextGenerator.of_trainer(trainer, self.task_config.text)
            text_generator.start_chat()
            text_generator.generator.processors = LogitsProcessors({})  # the gradient is for the model's own odds
            self._text_generator = trainer, text_generator
        return text_generator

    def answered(
        self, evaluator: Evaluator, dataset: PromptDataset, rows: Array, sampling: Sampling
    ) -> tuple[list[list[int]], list[str], Array]:
        """Generate an answer for each of those rows. Return their tokens, their texts and their rewards."""
        if not len(rows):
            return [], [], np.empty(0)
        text_generator = self._generator_for(evaluator.trainer)
        answers = text_generator.ids([dataset.prompts[row] for row in rows.tolist()], dataset.max_new_tokens, sampling)
        texts = list(map(text_generator.text_of, answers))
        return answers, texts, self.rewards.of(dataset, rows, texts)


class RewardMetrics(TaskMetrics):
    """The mean reward of the greedy answers. The validation loss is its negative."""

    data: PromptData

    def scored(self, evaluator: Evaluator, dataset: Dataset) -> tuple[Metrics, Array]:
        rows = evaluator.ranks.shard(np.arange(len(dataset)))
        with evaluator.ranks.together(), activity("Generating answers to score"):
            answers, _, own = self.data.answered(evaluator, cast(PromptDataset, dataset), rows, GREEDY)
        rewards, lengths = np.empty(len(dataset)), np.empty(len(dataset))
        for of_rank, own_rewards, own_lengths in evaluator.ranks.all_gather((rows, own, list(map(len, answers)))):
            rewards[of_rank], lengths[of_rank] = own_rewards, own_lengths
        reward = float(rewards.mean())
        return {"loss": -reward, "reward": reward, "answer_length": float(lengths.mean())}, -rewards


class Grpo(JudgedAnswers):
    """The task `grpo`: reinforcement learning from reward functions."""

    name = "grpo"
    options_taken = ("reward", "samples", "max_new_tokens")
    samples_its_batches = True
    data_class = PromptData
    metrics_class = RewardMetrics
    data: PromptData

    def objective(self, training: Dataset) -> Objective:
        return GroupRelativePolicy(self.task_config.output, self.data.samples)

    def defaults(self, training: Dataset) -> Defaults:
        return Defaults(2, 1e-5, 200, 20, lora_learning_rate=3e-4)

    def check(self, evaluator: Evaluator, model: Model, dataset: Dataset) -> None:
        if evaluator.settings.shard_weights or evaluator.batching.size < evaluator.ranks.size:
            raise InputError(
                f"Each rank samples answers by itself, so it needs the whole model and a prompt. Drop "
                f"{option('shard_weights')}, and give a {option('batch_size')} of at least the number of ranks."
            )
        super().check(evaluator, model, dataset)

    def stand_in_batch(self, dataset: Dataset, rows: Array) -> dict[str, Array]:
        return dataset.batch(rows) | {ADVANTAGES: np.zeros(len(rows) * self.data.samples, FLOAT32)}

    def step_batch(self, evaluator: Evaluator, dataset: Dataset, rows: Array, key: tuple[int, int]) -> StepBatch:
        assert isinstance(dataset, PromptDataset)
        seed = int(np.random.SeedSequence([*key, evaluator.ranks.rank]).generate_state(1, np.uint64)[0])
        with evaluator.ranks.together():
            sampling = Sampling(temperature=1, seed=seed)
            answers, texts, rewards = self.data.answered(evaluator, dataset, rows.repeat(dataset.samples), sampling)
        arrays = dataset.with_answers(rows, answers)
        arrays[ADVANTAGES] = advantages_of(rewards.reshape(len(rows), -1)).ravel()
        of_all = np.concatenate(evaluator.ranks.all_gather(np.c_[rewards, list(map(len, answers))])).mean(0)
        best = int(rewards[: dataset.samples].argmax())
        sample = {
            "prompt": dataset.cells_of(int(rows[0]))[PROMPTS],
            "answer": texts[best],
            "reward": float(rewards[best]),
        }
        return StepBatch(arrays, {"reward": float(of_all[0]), "answer_length": float(of_all[1])}, sample)
