"""The jobs of `media_jobs.py` in PyTorch, under autocast and with Benday's default settings.

As Benday does, each holds out a tenth of its rows, scores them after each epoch, and batches rows of like length.
"""

import random
import sys
from pathlib import Path

import torch
import transformers
from job_recipes import chunks, column
from jobs import read, write
from media_jobs import MODELS, quality, share_with_nearest_text
from PIL import Image

from benday.data.processors.audio_files import read_audio


class Digits:
    batch_size, learning_rate, epochs, group = 4, 3e-5, 2, "audio"

    def __init__(self, name):
        self.processor = transformers.AutoProcessor.from_pretrained(name, language="en", task="transcribe")
        self.model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
        self.model.model.encoder.embed_positions.requires_grad_(False)

    def features(self, rows):
        clips = [read_audio(Path(row["audio"]), 16_000) for row in rows]
        with torch.autocast("cpu", enabled=False):
            return self.processor(clips, sampling_rate=16_000, return_tensors="pt").input_features

    def batches(self, rows):
        return list(chunks(rows, self.batch_size))

    def loss(self, rows):
        tokens = self.processor.tokenizer([f" {row['text']}" for row in rows], padding=True, return_tensors="pt")
        labels = tokens.input_ids.masked_fill(tokens.attention_mask == 0, -100)[:, 1:]
        return self.model(self.features(rows), labels=labels).loss

    def predict(self, rows):
        ids = self.model.generate(self.features(rows), language="en", task="transcribe")
        return self.processor.batch_decode(ids, skip_special_tokens=True)


class Questions:
    batch_size, learning_rate, epochs, group = 16, 5e-5, 3, "context"

    def __init__(self, name):
        self.processor = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)

    def windows(self, rows):
        """Return the model's inputs, and for each window its row and its context's offsets."""
        options = {"max_length": 384, "stride": 128, "truncation": "only_second", "padding": True}
        options |= {"return_overflowing_tokens": True, "return_offsets_mapping": True, "return_tensors": "pt"}
        tokens = self.processor(column(rows, "question"), column(rows, "context"), **options)
        is_context = torch.tensor([[n == 1 for n in tokens.sequence_ids(i)] for i in range(len(tokens.input_ids))])
        offsets = tokens.offset_mapping.masked_fill(~is_context[..., None], -1)
        return (tokens.input_ids, tokens.attention_mask), tokens.overflow_to_sample_mapping.tolist(), offsets

    def batches(self, rows):
        return list(chunks(sorted(rows, key=lambda row: len(row["context"]) // 300), self.batch_size))

    def loss(self, rows):
        (inputs, numbers, offsets), labels = self.windows(rows), []
        for number, own in zip(numbers, offsets, strict=True):
            answer = rows[number]["answers"][0]
            start, end = answer["answer_start"], answer["answer_start"] + len(answer["text"])
            touched = ((own[:, 1] > start) & (own[:, 0] < end)).nonzero().flatten().tolist()
            is_whole = touched and own[touched[0], 0] <= start and own[touched[-1], 1] >= end
            labels.append((touched[0], touched[-1]) if is_whole else (0, 0))
        starts, ends = torch.tensor(labels).T
        return self.model(*inputs, start_positions=starts, end_positions=ends).loss

    def predict(self, rows):
        inputs, numbers, offsets = self.windows(rows)
        outputs, best = self.model(*inputs), [(-torch.inf, "")] * len(rows)
        for number, own, starts, ends in zip(numbers, offsets, outputs.start_logits, outputs.end_logits, strict=True):
            is_span = ((own[:, :1] >= 0) & (own[:, 0] >= 0)).triu()
            scores = (starts.float()[:, None] + ends).masked_fill(~is_span, -torch.inf)
            first, last = divmod(int(scores.argmax()), len(scores))
            best[number] = max(
                best[number], (scores.max().item(), rows[number]["context"][own[first, 0] : own[last, 1]])
            )
        return [text for _, text in best]


class Pictures:
    batch_size, learning_rate, epochs, group = 4, 5e-5, 2, "image"

    def __init__(self, name):
        self.processor = transformers.AutoProcessor.from_pretrained(name, size={"longest_edge": 512})
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        for part in (self.model.model.vision_model, self.model.model.connector):
            part.requires_grad_(False)

    def inputs(self, rows, with_answers):
        texts = []
        for row in rows:
            question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["question"]}]}
            answers = [{"role": "assistant", "content": [{"type": "text", "text": row["answer"]}]}] * with_answers
            texts.append(self.processor.apply_chat_template([question, *answers], add_generation_prompt=not answers))
        images = [[Image.open(row["image"])] for row in rows]
        return self.processor(text=texts, images=images, padding=True, return_tensors="pt")

    def batches(self, rows):
        return list(chunks(rows, self.batch_size))

    def loss(self, rows):
        """Each answer is one token, which is followed by the end of the turn and a line break."""
        inputs = self.inputs(rows, with_answers=True)
        labels = torch.full_like(inputs.input_ids, -100)
        labels[:, -3:-1] = inputs.input_ids[:, -3:-1]
        return self.model(**inputs, labels=labels).loss

    def predict(self, rows):
        inputs = self.inputs(rows, with_answers=False)
        ids = self.model.generate(**inputs, max_new_tokens=256)[:, inputs.input_ids.shape[1] :]
        return self.processor.batch_decode(ids, skip_special_tokens=True)

    def validate(self, rows):
        return sum(self.loss(some).item() for some in self.batches(rows)) / len(self.batches(rows))


class Captions:
    batch_size, learning_rate, epochs, group = 32, 1e-5, 2, "image"

    def __init__(self, name):
        self.processor = transformers.AutoProcessor.from_pretrained(name)
        self.model = transformers.AutoModel.from_pretrained(name)

    def outputs(self, rows):
        images = [Image.open(row["image"]).convert("RGB") for row in rows]
        inputs = self.processor(text=column(rows, "text"), images=images, padding="max_length", return_tensors="pt")
        return self.model(**inputs), (inputs.input_ids[:, None] == inputs.input_ids).all(2)

    def batches(self, rows):
        return list(chunks(rows, self.batch_size))

    def loss(self, rows):
        (outputs, has_same_text), is_own = self.outputs(rows), torch.eye(len(rows), dtype=torch.bool)
        logits = outputs.logits_per_text.float()
        terms = torch.nn.functional.logsigmoid(torch.where(is_own, logits, -logits))
        return -terms[is_own | ~has_same_text].sum() / len(rows)

    def predict(self, rows):
        outputs, _ = self.outputs(rows)
        pairs = zip(outputs.image_embeds.tolist(), outputs.text_embeds.tolist(), strict=True)
        return [{"image_embeddings": image, "text_embeddings": text} for image, text in pairs]

    def validate(self, rows):
        return share_with_nearest_text(rows, predictions(self, rows))


def predictions(job, rows):
    job.model.eval()
    with torch.no_grad(), torch.autocast("cpu"):
        return [text for some in chunks(rows, job.batch_size) for text in job.predict(some)]


def train(job, rows):
    groups = sorted({row[job.group] for row in rows})
    held_out = set(random.sample(groups, len(groups) // 10))
    training, validation = ([row for row in rows if (row[job.group] in held_out) == side] for side in (False, True))
    parameters = dict(job.model.named_parameters())
    settings = [
        {"params": [weight], "weight_decay": 0.01 * (weight.ndim > 1)} | ({"lr": 1e-3} if "qa_outputs" in name else {})
        for name, weight in parameters.items()
    ]
    optimizer, steps = torch.optim.AdamW(settings, job.learning_rate), job.epochs * len(job.batches(training))
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for _ in range(job.epochs):
        batches = job.batches(random.sample(training, len(training)))
        job.model.train()
        for batch in random.sample(batches, len(batches)):
            with torch.autocast("cpu"):
                loss = job.loss(batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters.values(), 1)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        if hasattr(job, "validate"):
            with torch.no_grad(), torch.autocast("cpu"):
                print(job.validate(validation), flush=True)
        else:
            print(sum(map(quality, validation, predictions(job, validation))) / len(validation), flush=True)


if __name__ == "__main__":
    random.seed(seed := int(sys.argv[2]))
    torch.manual_seed(seed)
    job = {"digits": Digits, "questions": Questions, "pictures": Pictures, "captions": Captions}[sys.argv[1]](
        MODELS[sys.argv[1]]
    )
    train(job, read("train.jsonl"))
    job.model.save_pretrained("tuned by PyTorch")
    found = predictions(job, read("test.jsonl"))
    write("predictions.jsonl", [row if isinstance(row, dict) else {"prediction": row} for row in found])
