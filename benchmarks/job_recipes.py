"""Each whole job in PyTorch, with Benday's default settings: from train.jsonl and test.jsonl to predictions.jsonl.

python benchmarks/job_recipes.py JOB SEED
"""

import random
import sys

import torch
import transformers
from jobs import JOBS, read, write
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize

HEAD_LEARNING_RATE, MOST_NEW_TOKENS = 1e-3, 256


def column(rows, name):
    return [row[name] for row in rows]


def chunks(rows, size):
    return (rows[start : start + size] for start in range(0, len(rows), size))


class StepSpec(torch.nn.Module):
    batch, rate, head_rate = 16, 1e-4, HEAD_LEARNING_RATE
    new_head = "classifier"

    def __init__(self, job, rows):
        super().__init__()
        self.job, self.tokenizer = job, transformers.AutoTokenizer.from_pretrained(job.model)
        self.model = self.load(job.model, rows)

    def tokens(self, *texts, **options):
        return self.tokenizer(*texts, padding=True, truncation=True, max_length=256, return_tensors="pt", **options)

    def predictions(self, rows):
        return [each for part in chunks(rows, self.batch) for each in self.predict(part)]

    def merit(self, rows):
        return self.job.quality(rows, self.predictions(rows))

    def strata(self, rows):
        return [rows]


class Reviews(StepSpec):
    epochs, weights = 1, torch.ones(2)

    def load(self, name, rows):
        return transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def strata(self, rows):
        return [[row for row in rows if row["label"] == label] for label in "01"]

    def scores(self, rows):
        return self.model(**self.tokens(column(rows, "text"))).logits

    def loss(self, rows):
        labels = torch.tensor([int(row["label"]) for row in rows])
        return cross_entropy(self.scores(rows), labels, self.weights, reduction="none").mean()

    def predict(self, rows):
        return list(map(str, self.scores(rows).argmax(1).tolist()))


class Rare(Reviews):
    """With class weights, and the scores moved by the multiple of their logarithms that suits the held-out rows."""

    epochs = 4

    def __init__(self, job, rows):
        super().__init__(job, rows)
        self.weights = len(rows) / 2 / torch.tensor(list(map(len, self.strata(rows))))
        self.offsets = torch.nn.Parameter(torch.zeros(2))  # so that the best epoch's are saved

    def merit(self, rows):
        scores = torch.cat(list(map(self.scores, chunks(rows, self.batch))))
        labels, tried = torch.tensor([int(row["label"]) for row in rows]), torch.linspace(-16, 16, 321)[:, None]
        losses = {
            each: cross_entropy(scores + each, labels, 1 / labels.bincount()) for each in tried * self.weights.log()
        }
        self.offsets.copy_(min(losses, key=losses.get))
        return self.job.quality(rows, self.chosen(scores))

    def chosen(self, scores):
        return list(map(str, (scores + self.offsets).argmax(1).tolist()))

    def predict(self, rows):
        return self.chosen(self.scores(rows))


class Pairs(Reviews):
    epochs, new_head = 3, None

    def scores(self, rows):
        return self.model(**self.tokens(column(rows, "text"), column(rows, "text_pair"))).logits[:, 0]

    def loss(self, rows):
        return binary_cross_entropy_with_logits(self.scores(rows), torch.tensor([float(row["label"]) for row in rows]))

    def predict(self, rows):
        return [str(int(each > 0)) for each in self.scores(rows)]


class Embeddings(StepSpec):
    batch, rate, epochs = 32, 5e-5, 5

    def load(self, name, rows):
        return transformers.AutoModel.from_pretrained(name)

    def vectors(self, texts):
        inputs = self.tokens(texts)
        return normalize((self.model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1))

    def loss(self, rows):
        anchors, positives = (self.vectors(column(rows, name)) for name in ("anchor", "positive"))
        return cross_entropy(20 * anchors @ positives.T, torch.arange(len(rows)))

    def predictions(self, rows):
        return super().predictions(column(rows, "anchor") + column(rows, "positive"))

    def predict(self, texts):
        return self.vectors(texts).tolist()


class Tags(StepSpec):
    epochs, head_rate = 10, 3e-3

    def load(self, name, rows):
        self.names = sorted({tag for row in rows for tag in row["tags"]})
        return transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=len(self.names))

    def scores(self, rows):
        """Of the first piece of each row's words."""
        inputs = self.tokens(column(rows, "tokens"), is_split_into_words=True)
        for number, (row, scores) in enumerate(zip(rows, self.model(**inputs).logits, strict=True)):
            yield scores[[inputs.word_to_tokens(number, each).start for each in range(len(row["tokens"]))]]

    def loss(self, rows):
        labels = [self.names.index(tag) for row in rows for tag in row["tags"]]
        return cross_entropy(torch.cat(list(self.scores(rows))), torch.tensor(labels))

    def predict(self, rows):
        return [[self.names[each] for each in scores.argmax(1)] for scores in self.scores(rows)]


class Chat(StepSpec):
    batch, rate, epochs = 4, 1e-3, 2

    def load(self, name, rows):
        import peft

        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))

    def prompts(self, rows):
        chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
        return self.tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)

    def loss(self, rows):
        prompts, end = self.prompts(rows), self.tokenizer.eos_token
        inputs = self.tokens([each + row["completion"] + end for each, row in zip(prompts, rows, strict=True)])
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        for own, prompt in zip(labels, self.tokenizer(prompts)["input_ids"], strict=True):
            own[: len(prompt)] = -100
        return self.model(**inputs, labels=labels, use_cache=False).loss

    def merit(self, rows):
        return -sum(map(self.loss, chunks(rows, self.batch)))

    def predictions(self, rows):
        return [each for part in chunks(rows, 16) for each in self.predict(part)]

    def predict(self, rows):
        inputs = self.tokens(self.prompts(rows), padding_side="left")
        found = self.model.generate(**inputs, max_new_tokens=MOST_NEW_TOKENS)[:, inputs["input_ids"].shape[1] :]
        return self.tokenizer.batch_decode(found, skip_special_tokens=True)


class Seq2Seq(StepSpec):
    rate, epochs = 3e-4, 7

    def load(self, name, rows):
        self.most = 2 * max(map(len, self.tokenizer(column(rows, "target"))["input_ids"]))
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(name)

    def loss(self, rows):
        targets = self.tokens(column(rows, "target"))
        labels = targets["input_ids"].masked_fill(targets["attention_mask"] == 0, -100)
        return self.model(**self.tokens(column(rows, "source")), labels=labels, use_cache=False).loss

    def predict(self, rows):
        found = self.model.generate(**self.tokens(column(rows, "source")), max_new_tokens=self.most)
        return self.tokenizer.batch_decode(found, skip_special_tokens=True)


def optimizer_for(recipe):
    groups = {}
    for name, weight in recipe.model.named_parameters():
        rate = recipe.head_rate if name.split(".")[0] == recipe.new_head else recipe.rate
        groups.setdefault((rate, 0.01 * (weight.ndim > 1)), []).extend([weight] * weight.requires_grad)
    listed = [{"params": weights, "lr": rate, "weight_decay": decay} for (rate, decay), weights in groups.items()]
    return torch.optim.AdamW(listed, fused=True)


def main(name, seed):
    """A tenth is held out and scored after each epoch, and the best epoch is saved and used."""
    torch.manual_seed(seed)
    random.seed(seed)
    kinds = {each.__name__.lower(): each for each in (Reviews, Rare, Pairs, Embeddings, Tags, Chat, Seq2Seq)}
    recipe = kinds[name](JOBS[name], rows := read("train.jsonl"))
    held_out = [row for stratum in recipe.strata(rows) for row in stratum[: round(len(stratum) / 10)]]
    training, optimizer, best = [row for row in rows if row not in held_out], optimizer_for(recipe), None
    steps = recipe.epochs * -(-len(training) // recipe.batch)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for _ in range(recipe.epochs):
        recipe.train()
        for part in chunks(random.sample(training, len(training)), recipe.batch):
            recipe.loss(part).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        with torch.no_grad():
            merit = recipe.eval().merit(held_out)
        if best is None or merit >= best:  # on disk, where it adds nothing to the peak
            best = merit
            torch.save({key: each for key, each in recipe.named_parameters() if each.requires_grad}, "tuned.pt")
    recipe.load_state_dict(torch.load("tuned.pt", mmap=True), strict=False)
    with torch.no_grad():
        write("predictions.jsonl", ({"prediction": each} for each in recipe.predictions(read("test.jsonl"))))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
