"""Tiny jobs with any combination of options, and a small set of them that has every pair of options.

Under mpiexec, `python combinations.py CASE` runs one of them, given as JSON, in the working folder.
"""

import json
import random
import sys
from functools import partial
from itertools import combinations, product
from pathlib import Path

import benday as bd
from support.sample_files import lines
from support.speech import write_clips, write_wav2vec2, write_whisper
from support.text_models import BAD, GOOD, WORDS, checkpoint, reviews, write_tokenizer
from support.vision import coloured, write_model

#: The first value of each is the plain one.
OPTIONS = {
    "task": (
        "classify",
        "regress",
        "multi-label",
        "tag",
        "embed",
        "masked-lm",
        "lm",
        "chat",
        "seq2seq",
        "qa",
        "transcribe",
    ),
    "architecture": ("bert", "llama", "gpt2", "t5", "whisper", "wav2vec2", "gemma3", "qwen3_vl", "siglip"),
    "lora": (None, 4),
    "base_bits": (None, 4, 8),
    "precision": ("float32", "bfloat16"),
    "micro_batches": (1, 2),
    "memory_limit": (False, True),
    "offload": (False, True),
    "ranks": (1, 2),
    "format": ("onnx", "transformers", "peft"),
}
CHECKPOINTS = {
    "bert": ("BertForMaskedLM", {"num_hidden_layers": 1}),
    "llama": ("LlamaForCausalLM", {"num_hidden_layers": 1}),
    "gpt2": ("GPT2LMHeadModel", {"n_layer": 1}),
    "t5": ("T5ForConditionalGeneration", {"num_layers": 1, "decoder_start_token_id": 4}),
}
OF_TEXT = tuple(CHECKPOINTS)
OF_SPEECH = {"whisper": write_whisper, "wav2vec2": partial(write_wav2vec2, name="Wav2Vec2ForCTC large")}
ARCHITECTURES_OF = {"masked-lm": ("bert",), "lm": ("llama", "gpt2"), "chat": ("llama", "gpt2"), "seq2seq": ("t5",)}
ARCHITECTURES_OF |= {"qa": ("bert",), "transcribe": tuple(OF_SPEECH)}
#: These get images too. The tower of Qwen3-VL trains.
WITH_IMAGES = {"gemma3": "chat", "qwen3_vl": "chat", "siglip": "embed"}
TEMPLATE = (
    "{% for message in messages %}{{ ';' if message.role == 'user' else 'and' }} {{ message.content }} [SEP] "
    "{% endfor %}{% if add_generation_prompt %}and {% endif %}"
)
#: One batch has all the rows, so that the way in which batches are drawn changes nothing.
ROWS, STEPS = 8, 3
#: The loss must fall by more than bfloat16's rounding, and not diverge.
LEARNING_RATES = dict.fromkeys(OPTIONS["task"], 0.05) | {"regress": 0.005, "tag": 0.005, "transcribe": 0.005}
PLAIN = {name: values[0] for name, values in OPTIONS.items()}


def is_refused(case):
    """Return whether the manual says that the combination cannot be trained."""
    if case["format"] == "peft" and not case["lora"]:
        return True
    if task := WITH_IMAGES.get(case["architecture"]):
        return case["task"] != task or (task == "chat" and case["format"] == "onnx")
    return case["architecture"] not in ARCHITECTURES_OF.get(case["task"], OF_TEXT)


def pairs_in(case):
    return set(combinations(case.items(), 2))


def pairwise_cases(seed):
    """Return cases that have, between them, every pair of values that any accepted combination has."""
    every = (dict(zip(OPTIONS, values, strict=True)) for values in product(*OPTIONS.values()))
    candidates = [case for case in every if not is_refused(case)]
    random.Random(seed).shuffle(candidates)
    candidates = [(case, pairs_in(case)) for case in candidates[:2000]]
    missing, chosen = set().union(*(pairs for _, pairs in candidates)), []
    while missing:
        # Two ranks cost three times as much as one, so they must bring more new pairs.
        case, pairs = max(candidates, key=lambda candidate: len(candidate[1] & missing) / candidate[0]["ranks"] ** 0.3)
        chosen.append(case)
        missing -= pairs
    return chosen


def _row(task, number, words):
    text, backwards = " ".join(words), " ".join(reversed(words[-3:]))
    match task:
        case "classify":
            return {"text": text, "label": "abc"[number % 3]}
        case "regress":
            return {"text": text, "label": number / 3}
        case "multi-label":
            return {"text": text, "label": [name for bit, name in enumerate("abc") if number >> bit & 1]}
        case "tag":
            return {
                "tokens": words,
                "tags": ["B-X" if word in GOOD else "B-Y" if word in BAD else "O" for word in words],
            }
        case "embed":
            return {"anchor": text, "positive": f"very {backwards}"}
        case "chat":
            return {"prompt": text, "completion": backwards}
        case "seq2seq":
            return {"source": text, "target": backwards}
        case "qa":
            return {"question": "very", "context": text, "answer": words[1]}
    return {"text": text}


def write_files(case):
    """Write the checkpoint "m" and the two data files into the working folder."""
    if case["architecture"] in OF_SPEECH:
        OF_SPEECH[case["architecture"]]("m")
    elif case["architecture"] in WITH_IMAGES:
        write_model(case["architecture"])
    else:
        name, settings = CHECKPOINTS[case["architecture"]]
        Path(checkpoint(name, **settings), "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    if case["task"] == "qa":
        write_tokenizer("m/tokenizer.json", WORDS, WORDS[:5], "[UNK]", "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1")
    for seed, file in enumerate(("training.jsonl", "validation.jsonl")):
        if case["task"] == "transcribe":
            lines(({"audio": path, "text": text} for path, text in write_clips(ROWS, f"clips{seed}", seed)), file)
            continue
        if case["architecture"] in WITH_IMAGES:
            text = "answer" if case["task"] == "chat" else "text"
            rows = enumerate(coloured(ROWS, f"images{seed}"))
            lines(({"image": path, "question": "what?", text: colour + "?" * n} for n, (path, colour) in rows), file)
            continue
        texts = [text.split()[: 3 + number % 4] for number, (text, _) in enumerate(reviews(ROWS, seed))]
        lines((_row(case["task"], number, words) for number, words in enumerate(texts)), file)


def train(case, output, **options):
    """Return the result of the case's job. With a memory limit, that is the least that the job accepts."""
    job = bd.prepare(
        "m",
        "training.jsonl",
        validation="validation.jsonl",
        train_vision=case["architecture"] == "qwen3_vl",
        **{name: case[name] for name in ("task", "lora", "base_bits")},
    )
    options |= {name: case[name] for name in ("precision", "micro_batches", "format")}
    options |= {"steps": STEPS, "batch_size": ROWS, "lr": LEARNING_RATES[case["task"]], "threads": 1}
    if case["architecture"] in WITH_IMAGES:
        options["lr"] = 0.002
    if case["offload"]:
        Path("offloaded").mkdir(exist_ok=True)
        options["offload"] = "offloaded"
    limit = 1 if case["memory_limit"] else None
    while True:
        try:
            return bd.finetune(job, output, optimizer=bd.SGD(momentum=0.9), memory_limit=limit, **options)
        except bd.MemoryLimitError as error:
            replicas = options.get("replicas")
            needed = max(replicas.allgather(error.minimum_bytes)) if replicas else error.minimum_bytes
            assert needed > limit, error
            limit = needed


if __name__ == "__main__":
    from mpi4py import MPI

    given = json.loads(sys.argv[1])
    result = train(given["case"], given["output"], replicas=MPI.COMM_WORLD, **given["options"])
    if MPI.COMM_WORLD.rank == 0:
        Path("result.json").write_text(json.dumps(result))
