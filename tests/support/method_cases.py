"""Tiny jobs of each method beyond supervised tuning. `oracles/methods.py` records what other libraries make of them.

Each takes three steps of plain SGD on all of its rows, so the weights' change shows the gradients.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import load_file, save_file

import benday as bd
from benday.tasks.jobs.text_generator import TextGenerator
from support.checkpoints import sketch, write_recorded
from support.decoders import write_decoder
from support.sample_files import lines
from support.text_models import reviews, save_tokenizer

RECORDED = Path(__file__).parent / "recorded" / "methods.json"
ROWS, STEPS, LEARNING_RATE, SAMPLES = 4, 3, 0.02, 3
#: TRL scores all that follows a prompt, so here nothing follows the token that ends an answer.
TEMPLATE = (
    "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}<close>{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)
TEXTS = [" ".join(text.split()[: 2 + number % 4]) for number, (text, _) in enumerate(reviews(40))]
TEXTS = list(dict.fromkeys(TEXTS))
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "pad_token_id": 0}


def says(role, number):
    return [{"role": role, "content": TEXTS[number]}]


def rows_of(name):
    def row(n):
        prompt, first, second = says("user", n), says("assistant", n + ROWS), says("assistant", n + 2 * ROWS)
        negatives = {"negative_1": TEXTS[n + 2 * ROWS], "negative_2": TEXTS[n + 3 * ROWS]}
        return {
            "dpo": {"prompt": prompt, "chosen": first, "rejected": second},
            "dpo, implicit prompts": {"chosen": prompt + first, "rejected": prompt + second},
            "kto": {"prompt": prompt, "completion": first, "label": n % 2 == 0},
            "grpo": {"prompt": prompt, "wanted": 3 * n},
            "chat teacher": {"prompt": prompt, "completion": first},
            "classify teacher": {"text": TEXTS[n], "label": "ab"[n > 0]},
            "embed": {"anchor": TEXTS[n], "positive": TEXTS[n + ROWS], **negatives},
            "embed, scores": {"sentence1": TEXTS[n], "sentence2": TEXTS[n + ROWS], "score": [0.5, 0, 1, 0.5][n]},
        }[name]

    return [row(n) for n in range(ROWS)]


def near_wanted_length(completions, wanted, **others):
    return [-abs(len(completion) - length) for completion, length in zip(completions, wanted, strict=True)]


def fixed_answer(prompt, sample):
    """Stands in for sampling, so that both libraries learn from the same tokens. 2 is the end token."""
    random = np.random.default_rng([*prompt, sample])
    return [*random.integers(70, 90, random.integers(1, 7)).tolist(), 2]


#: For each: its rows, and the arguments of `prepare`.
CASES = {
    "dpo": ("dpo", {"task": "dpo", "beta": 0.2}),
    "dpo, implicit prompts": ("dpo, implicit prompts", {"task": "dpo"}),
    "dpo with dora": ("dpo", {"task": "dpo", "lora": 2, "dora": True}),
    "kto": ("kto", {"task": "kto"}),
    "grpo": ("grpo", {"task": "grpo", "reward": near_wanted_length, "samples": SAMPLES, "max_new_tokens": 8}),
    "chat teacher": ("chat teacher", {"task": "chat", "teacher": "teacher"}),
    "classify teacher": ("classify teacher", {"task": "classify", "teacher": "teacher"}),
    "negatives": ("embed", {"task": "embed"}),
    "matryoshka": ("embed", {"task": "embed", "matryoshka": [8, 4]}),
    "negatives with dora": ("embed", {"task": "embed", "lora": 2, "dora": True}),
    "prefixes": ("embed", {"task": "embed", "query_prefix": "the ", "document_prefix": "very "}),
    "scores": ("embed, scores", {"task": "embed", "matryoshka": [4]}),
}


def write_encoder(folder, name, **settings):
    save_tokenizer(Path(write_recorded(folder, name, **NO_DROPOUT, **settings), "tokenizer.json"))


def write_files(name):
    """Write the checkpoints "m" and "teacher", and "rows.jsonl", into the working folder."""
    rows, options = CASES[name]
    lines(rows_of(rows), "rows.jsonl")
    if options["task"] == "embed":
        write_encoder("m", "BertModel")
    elif options["task"] == "classify":
        for folder in ("m", "teacher"):
            write_encoder(folder, "BertForSequenceClassification", id2label=dict(enumerate("ab")))
        weights = load_file("teacher/model.safetensors")
        weights["classifier.weight"] *= -3
        save_file(weights, "teacher/model.safetensors")
    else:
        write_decoder("m", template=TEMPLATE)
        write_decoder("teacher", "gemma2", template=TEMPLATE, hidden_size=48, final_logit_softcapping=3.0)


def changes_in(after, before):
    return {name: sketch(name, np.asarray(after[name]) - weight) for name, weight in before.items() if name in after}


def train(name, of_job=(), **options):
    """Return the loss of each step, and the sketch of each weight's change."""

    def fixed_answers(self, prompts, *_):
        return [fixed_answer(prompt, number % SAMPLES) for number, prompt in enumerate(prompts)]

    job, losses = bd.prepare("m", "rows.jsonl", validation=0, **CASES[name][1], **dict(of_job)), []
    options = {"steps": STEPS, "batch_size": ROWS, "schedule": "constant", "warmup": 0, "clip_norm": None} | options
    with mock.patch.object(TextGenerator, "ids", fixed_answers):
        bd.finetune(
            job,
            "out",
            optimizer=bd.SGD(lr=LEARNING_RATE),
            precision="float32",
            callbacks=[lambda step: losses.append(step["loss"])],
            **options,
        )
    return losses, changes_in(load_file("out/model.safetensors"), load_file("m/model.safetensors"))


def assert_same_training(found, expected, tolerance=1e-3):
    """Errors count against the largest change, since a gradient such as a key bias's is nothing but rounding."""
    np.testing.assert_allclose(found[0], expected[0], rtol=tolerance, atol=1e-6)
    assert found[1].keys() == expected[1].keys()
    largest = max(norm for norm, _ in expected[1].values())
    for name, (norm, _) in expected[1].items():
        allowed = tolerance * max(norm, largest / 100)
        np.testing.assert_allclose(found[1][name], expected[1][name], rtol=0, atol=allowed, err_msg=name)


def recorded(name):
    return json.loads(RECORDED.read_text())[name]


if __name__ == "__main__":  # under mpiexec, with a case's name and its micro-batches
    from mpi4py import MPI

    found = train(sys.argv[-2], micro_batches=int(sys.argv[-1]), replicas=MPI.COMM_WORLD, threads=1)
    assert_same_training(found, recorded(sys.argv[-2]))
    print("done")
