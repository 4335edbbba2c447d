"""Speech recognition and the classification of sound, from files to a tuned model and back to predictions."""

import json
import shutil
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

import benday as bd
from support import speech
from support.helpers import command, result_of
from support.sample_files import lines, write_csv
from support.speech import RATE, spoken, token, write_clips, write_wav2vec2, write_whisper

SLOW = pytest.mark.slow
MODELS = {"whisper": write_whisper, "wav2vec2": partial(write_wav2vec2, name="Wav2Vec2ForCTC large")}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def first_batch(model, data, **options):
    job = bd.prepare(model, data, validation=data, **options)
    return job, next(job.batches(100, held_out=True))


@SLOW
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_learns_to_transcribe_and_every_format_says_the_same(kind):
    write_clips(800)
    new = write_clips(12, "new", seed=1)
    flags = ["--validation", "new", "--steps", 500, "--lr", 0.01, "--batch-size", 16, "--precision", "float32"]
    result = result_of("train", MODELS[kind](), "clips", "-o", "tuned", *flags, cwd=".")
    assert result["validation_before"]["wer"] > 0.8
    assert result["validation"]["wer"] == result["validation"]["cer"] == 0
    bd.export("tuned", "tuned.onnx")
    for model in ("tuned", "tuned.onnx"):
        assert bd.evaluate(model, "new")["loss"] == pytest.approx(result["validation"]["loss"], rel=1e-3)
        predicted = bd.predict(model, [path for path, _ in new])["prediction"]
        assert [text.lower() for text in predicted] == [text for _, text in new]

    soundfile.write("stereo.flac", np.c_[spoken("mi do", 44_100), spoken("mi do", 44_100)], 44_100)
    soundfile.write("silence.wav", np.zeros(RATE), RATE)
    result_of("run", "tuned", "stereo.flac", "silence.wav", "-o", "texts.jsonl", cwd=".")
    texts = [json.loads(line)["prediction"].lower() for line in Path("texts.jsonl").read_text().splitlines()]
    assert texts == ["mi do", ""]
    if kind == "whisper":  # which takes half a second at a time
        parts = ["do re", "mi do", "re mi", "mi re"]
        soundfile.write("long.wav", np.concatenate([np.pad(spoken(part), (0, 1100)) for part in parts]), RATE)
        assert len(bd.predict("tuned", "long.wav")["prediction"][0].replace(" ", "")) >= 12


@SLOW
@pytest.mark.parametrize("kind", MODELS)
def test_a_folder_of_classes_is_classified(kind):
    for number in range(36):
        word = list(speech.PITCHES)[number % 3]
        Path("clips", word).mkdir(parents=True, exist_ok=True)
        soundfile.write(f"clips/{word}/{number}.wav", spoken(" ".join([word] * (1 + number % 2)), seed=number), RATE)
    result = bd.finetune(bd.prepare(MODELS[kind](), "clips", lora=4), "tuned", steps=150, lr=0.01, format="peft")
    assert result["validation"]["accuracy"] == 1
    assert not bd.load("tuned").load_warnings
    soundfile.write("new.ogg", spoken("re"), RATE)
    assert bd.predict("tuned", "new.ogg")["prediction"] == ["re"]
    assert bd.evaluate("tuned", [{"audio": "new.ogg", "label": "re"}])["accuracy"] == 1


@pytest.mark.parametrize("form", ["table", "other columns", "parquet", "splits"])
def test_each_form_of_the_data_gives_the_same_batch(form):
    rows, model = write_clips(5), write_wav2vec2()
    data = {"table": "a.csv", "other columns": "b.jsonl", "parquet": "c.parquet", "splits": "splits"}[form]
    write_csv(Path("a.csv"), ["audio", "text"], rows)
    lines(({"Sentence": text, "speaker": "x", "PATH": path} for path, text in rows), "b.jsonl")
    inside = [{"audio": {"bytes": Path(path).read_bytes(), "path": path}, "path": path, "text": t} for path, t in rows]
    pd.DataFrame(inside).to_parquet("c.parquet")
    shutil.copytree("clips", "splits/train")
    np.testing.assert_equal(first_batch(model, data)[1], first_batch(model, "clips")[1])


def test_every_bad_clip_is_named_before_training():
    write_clips(8)
    soundfile.write("clips/1.wav", spoken("do re mi do"), RATE)
    soundfile.write("clips/2.wav", np.full(4000, 0.1), RATE)
    Path("clips/4.wav").write_bytes(Path("clips/4.wav").read_bytes()[:-999])
    Path("clips/6.wav").write_text("no sound")
    with pytest.raises(bd.InputError) as refusal:
        bd.prepare(write_whisper(), "clips")
    problems = ["'1.wav' on line 3 .* lasts 0.60 seconds", "'2.wav'.* silent", "'4.wav'.* damaged", "'6.wav'.* be read"]
    assert refusal.match("(?s)" + ".*".join(problems))


@pytest.mark.parametrize(
    ("kind", "text", "options", "message"),
    [
        ("whisper", "do " * 12, {"language": "en"}, "line 2 .* has 16 tokens"),
        ("whisper", "do", {"language": "klingon"}, "'klingon', which the model lacks"),
        ("whisper", "do", {"task": "tag"}, "not for sound"),
        ("whisper", "do", {"tokenizer": "whisper/tokenizer.json"}, "uses its own tokenizer"),
        ("whisper", "", {}, "is empty"),
        ("wav2vec2", "do " * 12, {}, "line 2 .* needs 35 frames"),
        ("wav2vec2", "...", {}, "only punctuation"),
        ("wav2vec2", "do", {"language": "de"}, "not told the language"),
    ],
)
def test_mistakes_are_refused(kind, text, options, message):
    ((path, _),) = write_clips(1, most_words=1)
    write_csv(Path("a.csv"), ["audio", "text"], [(path, text)])
    with pytest.raises(bd.InputError, match=message):
        bd.prepare(MODELS[kind](), "a.csv", **options)


@pytest.mark.parametrize(
    ("languages", "options", "generation", "expected"),
    [
        (None, {"language": "German"}, {"language": "en"}, ["de", "de"]),
        (None, {}, {"language": "german"}, ["de", "de"]),
        (None, {}, {"forced_decoder_ids": [[1, token("de")]]}, ["de", "de"]),
        (["de-AT", "english"], {}, {"language": "en"}, ["de", "en"]),
    ],
)
def test_whisper_is_told_the_language_and_keeps_it(languages, options, generation, expected):
    rows = [{"audio": path, "text": "do ("} for path, _ in write_clips(2)]
    rows = [row | {"locale": own} for row, own in zip(rows, languages, strict=True)] if languages else rows
    job, batch = first_batch(write_whisper(**generation), rows, **options)
    for labels, read, language in zip(batch["labels"], batch["decoder_input_ids"], expected, strict=True):
        assert labels.tolist() == [
            token(language),
            token("transcribe"),
            token("notimestamps"),
            1,
            4,
            token("endoftext"),
        ]
        assert read.tolist() == [token("startoftranscript"), *labels[:-1]]
    written = job.model.pretrained.settings_in("generation_config.json")
    assert written["language"] == (None if languages else "de")
    assert written["suppress_tokens"] == []  # or the model could never write the bracket


def test_an_english_only_whisper_gets_neither_language_nor_task():
    job, batch = first_batch(write_whisper(is_multilingual=False), [{"audio": write_clips(1)[0][0], "text": "do"}])
    assert batch["labels"].tolist() == [[token("notimestamps"), 1, token("endoftext")]]
    assert not job.model.pretrained.settings_in("generation_config.json").keys() & {"language", "task"}


@SLOW
@pytest.mark.sweep
@pytest.mark.parametrize("name", ["Wav2Vec2ForCTC", "Wav2Vec2Model"])
@pytest.mark.parametrize("format", ["transformers", "peft"])
def test_characters_that_the_model_lacks_get_outputs(name, format):
    rows = [{"audio": path, "text": "Dö, re-mi!"} for path, _ in write_clips(2, most_words=1)]
    job, batch = first_batch(write_wav2vec2(name=name), rows, lora=2, base_bits=8)
    result = bd.finetune(job, "tuned", steps=2, format=format, precision="float32")
    spellings = {number: text for text, number in json.loads(Path("tuned/vocab.json").read_text()).items()}
    assert "".join(map(spellings.get, batch["labels"][0])) == ("DÖ|RE|MI" if "CTC" in name else "dö|re|mi")
    assert bd.evaluate("tuned", rows)["loss"] == pytest.approx(result["validation"]["loss"], rel=1e-4)


def test_padding_changes_no_clip_of_wav2vec2():
    runner, samples = bd.Runner(bd.load(write_wav2vec2())), spoken("do re")[None]
    alone, padded = (
        runner.run(
            {"input_values": np.pad(samples, widths), "attention_mask": np.pad(np.ones(samples.shape, int), widths)}
        )
        for widths in (0, [(0, 0), (0, 1500)])
    )
    np.testing.assert_allclose(padded["logits"][:, : alone["logits"].shape[1]], alone["logits"], atol=1e-4)


def test_spec_augment_hides_whole_spans_in_training_alone():
    model = bd.load(write_wav2vec2(mask_time_prob=0.3, mask_time_length=5))
    batch = {"input_values": np.ones((8, 100_000), np.float32), "attention_mask": np.ones((8, 100_000), int)}
    trainer = bd.Trainer(model, bd.MSE("logits", None), outputs=[name := "wav2vec2.spec_augment"])
    assert trainer.evaluate(batch)[name].any(2).all()
    is_hidden = ~trainer.step(batch)[name].any(2)
    assert is_hidden.mean() == pytest.approx(1 - (1 - 0.3 / 5) ** 5, abs=0.06)
    assert all(len(span) >= 5 for row in is_hidden for span in "".join(" x"[int(x)] for x in row).split()[:-1])


@SLOW
@pytest.mark.usefixtures("usual_signals")
@pytest.mark.parametrize("kind", MODELS)
def test_a_resume_is_exact(kind):
    write_clips(12)
    model, options = MODELS[kind](), {"steps": 6, "batch_size": 4, "lr": 0.01}
    bd.finetune(bd.prepare(model, "clips"), "whole", **options)

    def interrupt(step):
        if step["step"] == 4:
            signal.raise_signal(signal.SIGINT)

    with suppress(KeyboardInterrupt):
        bd.finetune(bd.prepare(model, "clips"), "parts", checkpoint="state", callbacks=[interrupt], **options)
    steps = []
    bd.finetune(bd.prepare(model, "clips"), "parts", checkpoint="state", callbacks=[steps.append], **options)
    assert steps[0]["step"] > 1
    assert Path("parts/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()


@SLOW
@pytest.mark.parametrize("kind", MODELS)
def test_an_onnx_file_trains_further_as_its_folder_does(kind):
    write_clips(8)
    bd.export(model := MODELS[kind](), "model.onnx")
    results = [bd.finetune(bd.prepare(start, "clips"), "tuned", steps=2) for start in (model, "model.onnx")]
    assert results[0]["validation"] == pytest.approx(results[1]["validation"])


@SLOW
@pytest.mark.parametrize(
    ("task", "labels"), [("regress", [0.5, 2.5]), ("multi-label", [["a"], ["a", "b"]]), ("classify", ["a", "b"])]
)
def test_sound_serves_each_task_with_labels_and_can_be_distilled(task, labels):
    rows = [{"audio": path, "label": labels[number % 2]} for number, (path, _) in enumerate(write_clips(8))]
    job = bd.prepare(write_wav2vec2(), rows, task=task, validation=rows)
    result = bd.finetune(job, "tuned", steps=3, precision="float32")
    assert bd.evaluate("tuned", rows)["loss"] == pytest.approx(result["validation"]["loss"], rel=1e-4)
    if task == "classify":
        assert bd.prepare(write_whisper(), [{"audio": row["audio"]} for row in rows], teacher="tuned").labels == labels


def test_transcripts_do_not_go_into_arrays():
    write_clips(1)
    assert "Transcripts are texts" in command("run", write_wav2vec2(), "clips", "-o", "a.npz").stderr
