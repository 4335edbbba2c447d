"""What Benday makes of the tiny models of images and texts, for the tests and for their oracle."""

from dataclasses import replace

import numpy as np
from safetensors.numpy import load_file

import benday as bd
from benday.generation.sampling import Sampling
from benday.runtime.machine import Machine
from benday.tasks.jobs.generating import Generation
from benday.tasks.jobs.preparing import setup_of
from support.vision import NEW_TOKENS, RATE, STEPS


def first_batch(model, data, **options):
    """Return the job, and one padded batch with all rows in their order."""
    job = bd.prepare(model, data, validation=0, **options)
    dataset = replace(setup_of(job).training)
    dataset.arrange(passes=1)
    return job, dataset.batch(np.arange(len(dataset)))


def rows_in(batch):
    return [row[mask > 0].tolist() for row, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


def tiles_in(batch):
    """Return the tiles that are no padding."""
    return batch["image_tiles"][batch["tile_places"][..., 4] > 0]


def changes_after_steps(folder, data, **options):
    """Take plain steps on all rows, write the folder "stepped", and return each tensor's change by its name there."""
    job = bd.prepare(folder, data, validation=0, **options)
    settings = {"lr": RATE, "optimizer": "sgd", "schedule": "constant", "precision": "float32"}
    bd.finetune(job, "stepped", steps=STEPS, batch_size=len(data), **settings)
    before, after = (load_file(f"{own}/model.safetensors") for own in (folder, "stepped"))
    assert before.keys() == after.keys()
    return {name: after[name] - before[name] for name in before}


def greedy_tokens(model, prompts, is_conversation=False, device="cpu"):
    generation = Generation(model, Sampling(), None, Machine(device), is_conversation=is_conversation, has_images=True)
    generator, rows = generation._generator, [generation._encoded(prompt).ids for prompt in prompts]
    generator.ends = set()
    return generator.ids(rows, NEW_TOKENS)
