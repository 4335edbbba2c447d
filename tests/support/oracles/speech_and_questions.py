"""Records what other libraries make of `speech_cases`. With `FOLDER FILE`, it compares real models instead.

The folder has WAV files of English speech, and the file has questions in SQuAD's JSON.
"""

import json
import sys
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import peft
import soundfile
import torch
import transformers as hf
from torchmetrics.functional.text import squad as torchmetrics_squad

import benday as bd
from benday.data.processors.audio_files import read_audio
from benday.data.processors.offsets import OffsetFinder
from benday.data.processors.tokenizer import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import speech_cases as cases

SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
SPEECH = {"openai/whisper-tiny": hf.WhisperForConditionalGeneration, "facebook/wav2vec2-base-960h": hf.Wav2Vec2ForCTC}
ODD_TEXTS = ["Cafe\u0301  6½ naïveté 😀 x\u200b İstanbul", "北京是中国的首都。 ab😀c a", "नमस्ते दुनिया, ﬁne Straße"]


def ctc(reduction):
    logits, *others = map(torch.tensor, cases.ctc_arrays())
    log_probabilities = logits.requires_grad_().log_softmax(2)
    loss = torch.nn.functional.ctc_loss(log_probabilities, *others, reduction=reduction, zero_infinity=True)
    loss.backward()
    return loss.item(), logits.grad.numpy().round(6).tolist()


def squad(answer, references):
    """As in SQuAD 2's script, a question with no answer has the empty one as its reference."""
    scores = torchmetrics_squad(
        {"prediction_text": answer, "id": "a"}, {"answers": {"text": references or [""]}, "id": "a"}
    )
    return [round(scores[name].item() / 100, 6) for name in ("exact_match", "f1")]


def record():
    def features(extractor, samples):
        return cases.sample_of(next(iter(extractor(cases.chirp(samples), sampling_rate=16_000).values()))[0]).tolist()

    transcripts, references = map(list, zip(*cases.TRANSCRIPTS, strict=True))
    answers = {
        "80 mels": features(hf.WhisperFeatureExtractor(chunk_length=1), 9000),
        "128 mels": features(hf.WhisperFeatureExtractor(128, chunk_length=1), 16_000),
        "waveform": features(hf.Wav2Vec2FeatureExtractor(), 9000),
        "error rates": {"wer": jiwer.wer(references, transcripts), "cer": jiwer.cer(references, transcripts)},
        "squad": [squad(*pair) for pair in cases.ANSWERS],
        **{f"ctc {reduction}": ctc(reduction) for reduction in ("mean", "sum")},
    }
    entries = (f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in answers.items())
    cases.RECORDED.write_text("{\n" + ",\n".join(entries) + "\n}\n")


def by_transformers(model, processor, samples):
    """Return its inputs, its logits and its text."""
    inputs = dict(processor(samples, sampling_rate=16_000, return_tensors="pt"))
    if "input_values" in inputs:
        logits = model(**inputs).logits
        inputs["attention_mask"] = torch.ones_like(inputs["input_values"], dtype=torch.long)
        return inputs, logits, processor.batch_decode(logits.argmax(2))[0]
    ids = model.generate(**inputs, return_dict_in_generate=True).sequences
    inputs["decoder_input_ids"] = ids
    return inputs, model(**inputs).logits, processor.batch_decode(ids, skip_special_tokens=True)[0].strip()


def compare_speech(name, paths, folder):
    """Compare the model as it is, and then an adapter of it, each in both libraries."""
    clips, source = [read_audio(path, 16_000) for path in paths], f"hf://{name}"
    model, processor = SPEECH[name].from_pretrained(name), hf.AutoProcessor.from_pretrained(name)
    for is_tuned in (False, True):
        found = [by_transformers(model, processor, samples) for samples in clips]
        same = sum(map(str.__eq__, bd.predict(source, paths)["prediction"], (text for *_, text in found)))
        inputs, logits, text = found[0]
        ours = bd.Runner(bd.load(source)).run({key: array.numpy() for key, array in inputs.items()})["logits"]
        error = np.linalg.norm(ours - logits.numpy()) / np.linalg.norm(logits)
        print(f"{name}, tuned {is_tuned}: {same} of {len(paths)} texts are equal, logits {error:.0e}, {text!r}")
        if not is_tuned:
            rows, source = [{"audio": str(path), "text": "number"} for path in paths[:4]], f"{folder}/adapter"
            bd.finetune(bd.prepare(f"hf://{name}", rows, lora=4), source, steps=2, format="peft")
            model, processor = peft.PeftModel.from_pretrained(model, source), hf.AutoProcessor.from_pretrained(source)


def compare_questions(file):
    paragraphs = [paragraph for article in json.loads(file.read_text())["data"] for paragraph in article["paragraphs"]]
    texts = [paragraph["context"] for paragraph in paragraphs] + ODD_TEXTS
    for name in (SQUAD, "distilbert/distilbert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"):
        theirs = hf.AutoTokenizer.from_pretrained(name)
        find_offsets, differing = OffsetFinder(Tokenizer(theirs.backend_tokenizer.to_str())), []
        for text in texts:
            encoded = theirs(text, add_special_tokens=False, return_offsets_mapping=True)
            pairs = zip(find_offsets(text, encoded["input_ids"]), encoded["offset_mapping"], strict=True)
            spans = [[text[slice(*span)].strip() for span in pair] for pair in pairs]
            differing += [pair for pair in spans if pair[0] != pair[1]]
        print(f"{name}: {len(differing)} tokens have other offsets: {differing[:14]}")

    rows = [
        {"question": p["qas"][0]["question"], "context": p["context"]} for p in paragraphs if len(p["context"]) < 900
    ]
    model, tokenizer = hf.AutoModelForQuestionAnswering.from_pretrained(SQUAD), hf.AutoTokenizer.from_pretrained(SQUAD)
    answers = []
    for row in rows[:40]:
        encoded = tokenizer(*row.values(), return_offsets_mapping=True, return_tensors="pt")
        offsets, is_context = encoded.pop("offset_mapping")[0], torch.tensor([n == 1 for n in encoded.sequence_ids()])
        outputs = model(encoded["input_ids"])
        is_span = (is_context[:, None] & is_context).triu()
        scores = (outputs.start_logits.T + outputs.end_logits).masked_fill(~is_span, -np.inf)
        first, last = divmod(int(scores.argmax()), len(scores))
        answers.append(row["context"][offsets[first, 0] : offsets[last, 1]])
    same = sum(map(str.__eq__, bd.predict(f"hf://{SQUAD}", rows[:40])["prediction"], answers))
    print(f"{SQUAD}: {same} of {len(answers)} answers are equal")


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if len(sys.argv) == 1:
        record()
        sys.exit()
    with torch.no_grad(), tempfile.TemporaryDirectory() as temporary:
        paths = sorted(Path(sys.argv[1]).glob("*.wav"))
        paths = paths[:: len(paths) // 8][:8]
        joined = np.concatenate([np.pad(read_audio(path, 16_000), 4000) for path in paths])
        soundfile.write(longer := Path(temporary, "joined.flac"), joined, 16_000)
        for name in SPEECH:
            compare_speech(name, [longer, *paths], temporary)
        compare_questions(Path(sys.argv[2]))
