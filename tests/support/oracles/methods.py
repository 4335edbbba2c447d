"""Holds DPO, KTO, GRPO, DoRA, distillation and retrieval to TRL, PEFT and sentence-transformers.

`--record` keeps their answers.
"""

import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import datasets
import peft
import torch
import transformers as hf
import trl
from safetensors.numpy import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses as sentence_losses
from trl.experimental.gkd import GKDTrainer

sys.path.insert(0, str(Path(__file__).parents[2]))
import benday as bd
from support import method_cases as cases
from support.method_cases import CASES, LEARNING_RATE, ROWS, SAMPLES, STEPS

PLAIN_SGD = {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
PLAIN_SGD |= {"max_steps": STEPS, "per_device_train_batch_size": ROWS, "logging_steps": 1, "save_strategy": "no"}
PLAIN_SGD |= {"bf16": False, "use_cpu": True, "report_to": [], "gradient_checkpointing": False, "disable_tqdm": True}


def tokenizer_of(folder):
    is_decoder = Path(folder, "tokenizer_config.json").exists()
    if is_decoder:
        return hf.PreTrainedTokenizerFast.from_pretrained(folder, pad_token="<unk>")
    return hf.PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json", pad_token="[PAD]")


def causal_model(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def adapted(model, options):
    """Give the model PEFT's DoRA if the options ask for it. Only the random factors are Benday's."""
    if not options.get("dora"):
        return model
    start = bd.prepare("m", "rows.jsonl", validation=0, **options).model.parameters
    factors = {name.removesuffix(".lora_A"): array for name, array in start.items() if name.endswith(".lora_A")}
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=4, use_dora=True, target_modules=list(factors)))
    for name, array in factors.items():
        model.base_model.model.get_submodule(name).lora_A["default"].weight.data = torch.tensor(array.T)
    return model


class WithFixedAnswers(trl.GRPOTrainer):
    def _generate_single_turn(self, prompt_ids, *others, **named):
        return [cases.fixed_answer(prompt, number % SAMPLES) for number, prompt in enumerate(prompt_ids)], None, None


def near_wanted_length(completions, **columns):
    return cases.near_wanted_length([messages[0]["content"] for messages in completions], **columns)


def by_trl(rows, options):
    model = adapted(causal_model("m"), options)
    shared = {"model": model, "train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer_of("m")}
    if options["task"] == "grpo":
        own = {"per_device_train_batch_size": ROWS * SAMPLES, "num_generations": SAMPLES, "max_completion_length": 8}
        trainer = WithFixedAnswers(args=trl.GRPOConfig(**PLAIN_SGD | own), reward_funcs=near_wanted_length, **shared)
    else:
        kind, config = (trl.DPOTrainer, trl.DPOConfig) if options["task"] == "dpo" else (trl.KTOTrainer, trl.KTOConfig)
        trainer = kind(args=config(**PLAIN_SGD, beta=options.get("beta", 0.1)), ref_model=causal_model("m"), **shared)
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], model


def descended(model, loss):
    optimizer, losses = torch.optim.SGD(model.parameters(), LEARNING_RATE), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        losses.append(value.item())
    return losses, model


def distilled_chat(rows):
    model, teacher, tokenizer = causal_model("m"), causal_model("teacher"), tokenizer_of("m")
    batch = tokenizer.apply_chat_template(
        [row["prompt"] + row["completion"] for row in rows], padding=True, return_tensors="pt"
    )
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for own, row in zip(labels, rows, strict=True):
        own[: len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])] = -100
    targets = teacher(**batch).logits.detach()[:, :-1]
    return descended(
        model, lambda: GKDTrainer.generalized_jsd_loss(model(**batch).logits[:, :-1], targets, labels[:, 1:], beta=0)
    )


def distilled_classifier(rows):
    model, teacher = map(hf.AutoModelForSequenceClassification.from_pretrained, ("m", "teacher"))
    batch = tokenizer_of("m")([row["text"] for row in rows], padding=True, return_tensors="pt")
    labels, targets = torch.tensor(["ab".index(row["label"]) for row in rows]), teacher(**batch).logits.detach()

    def loss():
        logits, functional = model(**batch).logits, torch.nn.functional
        divergence = functional.kl_div((logits / 4).log_softmax(1), (targets / 4).softmax(1), reduction="batchmean")
        return (16 * divergence + functional.cross_entropy(logits, labels)) / 2

    return descended(model, loss)


def by_sentence_transformers(rows, options):
    tokenizer_of("m").save_pretrained("with tokenizer")
    hf.AutoModel.from_pretrained("m").save_pretrained("with tokenizer")
    model, has_scores = SentenceTransformer("with tokenizer"), "score" in rows[0]
    loss = (sentence_losses.CoSENTLoss if has_scores else sentence_losses.MultipleNegativesRankingLoss)(model)
    if sizes := options.get("matryoshka"):
        loss = sentence_losses.MatryoshkaLoss(model, loss, [model.get_embedding_dimension(), *sizes])
    columns = [[row[name] for row in rows] for name in rows[0] if name != "score"]
    prompts = [options.get("document_prefix" if place else "query_prefix") for place in range(len(columns))]
    labels = torch.tensor([row["score"] for row in rows]) if has_scores else None

    def of_batch():
        return loss([model.preprocess(*pair) for pair in zip(columns, prompts, strict=True)], labels)

    return descended(adapted(model[0].auto_model, options), of_batch)


def expected(name):
    rows, options = cases.rows_of(CASES[name][0]), CASES[name][1]
    if "teacher" in options:
        losses, model = (distilled_chat if options["task"] == "chat" else distilled_classifier)(rows)
    else:
        losses, model = (by_sentence_transformers if options["task"] == "embed" else by_trl)(rows, options)
    model = model.merge_and_unload() if options.get("dora") else model
    return losses, cases.changes_in(model.state_dict(), load_file("m/model.safetensors"))


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    answers = {}
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            cases.write_files(name)
            answers[name] = expected(name)
            if "--record" not in sys.argv:
                cases.assert_same_training(cases.train(name), answers[name])
            print(name, answers[name][0])
    if "--record" in sys.argv:
        entries = (f"{json.dumps(name)}: {json.dumps(answer, default=float)}" for name, answer in answers.items())
        cases.RECORDED.write_text("{\n" + ",\n".join(entries) + "\n}\n")
