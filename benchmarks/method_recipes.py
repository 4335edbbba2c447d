"""The contenders of `methods.py`. Each runs in a process of its own, in the folder with the data."""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median

from jobs import MINI, read

CHAT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RANK, DPO_RATE, GRPO_RATE, GRPO_STEPS, NEW_TOKENS = 8, 5e-4, 3e-3, 20, 32
SCHEDULE = {"schedule": "linear", "warmup": 0, "clip_norm": 1.0, "checkpoint": False}
#: TRL's defaults, but for the activation checkpointing that would slow it down.
OF_TRL = {"use_cpu": True, "bf16": True, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no"}


def exclamations(completions, **others):
    """The reward: exclamation marks, up to three."""
    texts = (text if isinstance(text, str) else text[0]["content"] for text in completions)
    return [min(text.count("!"), 3) / 3 for text in texts]


def progress_of(rewards):
    return {"first rewards": round(fmean(rewards[:5]), 3), "last rewards": round(fmean(rewards[-5:]), 3)}


def benday_dpo():
    import benday as bd

    job = bd.prepare(f"hf://{CHAT}", "train.jsonl", task="dpo", validation="test.jsonl", lora=RANK)
    result = bd.finetune(job, "out", format="peft", optimizer=bd.AdamW(DPO_RATE, weight_decay=0), **SCHEDULE)
    return {name: round(result["validation"][name], 3) for name in ("accuracy", "margin")}


def benday_grpo():
    import benday as bd

    own, rewards = {"reward": exclamations, "max_new_tokens": NEW_TOKENS, "lora": RANK}, []
    job = bd.prepare(f"hf://{CHAT}", "train.jsonl", task="grpo", validation=0, **own)
    options = {"steps": GRPO_STEPS, "callbacks": [lambda step: rewards.append(step["reward"])], **SCHEDULE}
    bd.finetune(job, "out", format="peft", optimizer=bd.AdamW(GRPO_RATE, weight_decay=0), **options)
    return progress_of(rewards)


def trained_by_trl(kind, config, **others):
    import datasets
    import peft
    import torch
    import transformers

    trainer = kind(
        transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32),
        args=config,
        train_dataset=datasets.Dataset.from_list(read("train.jsonl")),
        processing_class=transformers.AutoTokenizer.from_pretrained(CHAT),
        peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
        **others,
    )
    trainer.train()
    trainer.save_model("out of TRL")
    return trainer


def trl_dpo():
    import datasets
    import trl

    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "num_train_epochs": 1}
    config = trl.DPOConfig(learning_rate=DPO_RATE, **sizes, **OF_TRL)
    found = trained_by_trl(trl.DPOTrainer, config, eval_dataset=datasets.Dataset.from_list(read("test.jsonl")))
    found = found.evaluate()
    return {"accuracy": round(found["eval_rewards/accuracies"], 3), "margin": round(found["eval_rewards/margins"], 3)}


def trl_grpo():
    import trl

    sizes = {"per_device_train_batch_size": 16, "num_generations": 8, "max_completion_length": NEW_TOKENS}
    config = trl.GRPOConfig(learning_rate=GRPO_RATE, max_steps=GRPO_STEPS, logging_steps=1, **sizes, **OF_TRL)
    history = trained_by_trl(trl.GRPOTrainer, config, reward_funcs=exclamations).state.log_history
    return progress_of([entry["reward"] for entry in history if "reward" in entry])


def accuracy_of(model):
    import benday as bd

    return {"accuracy": round(bd.evaluate(model, "test.jsonl")["accuracy"], 3)}


def distilled():
    import benday as bd

    bd.finetune(bd.prepare(f"hf://{MINI}", "train.jsonl", teacher=f"hf://{TEACHER}"), "out")
    return accuracy_of("out")


def teacher():
    return accuracy_of(f"hf://{TEACHER}")


def milliseconds_per_triplet(batch_size, steps, **options):
    """The median over the steps but the first, which compiles, and the last, which is followed by a check."""
    import benday as bd

    job, ends = bd.prepare(f"hf://{MINI}", "train.jsonl", task="embed", validation=0, max_length=128), []
    options |= {"callbacks": [lambda _: ends.append(time.perf_counter())], "checkpoint": False}
    bd.finetune(job, "out", batch_size=batch_size, steps=steps, **options)
    seconds = median(end - start for start, end in pairwise(ends[:-1]))
    return {"ms for each triplet": round(1000 * seconds / batch_size, 1)}


def large_batch():
    return milliseconds_per_triplet(1024, 3, micro_batches=128)


def small_batches():
    return milliseconds_per_triplet(32, 6)


if __name__ == "__main__":
    Path("figures.json").write_text(json.dumps(globals()[sys.argv[1]]()))
