"""Conversations with images, from files to a tuned vision-language model and back to its answers."""

import base64
import io
import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import benday as bd
from benday.data.caching import features
from benday.generation.image_encoder import ImageEncoder
from benday.runtime.engine import Engine
from support import vision
from support.byte_model import byte_model
from support.checkpoints import sketch
from support.helpers import command, result_of
from support.sample_files import lines, write_csv
from support.vision import CHAT_MODELS, answer, coloured, conversations, recorded, user, write_image, write_model
from support.vision_jobs import changes_after_steps, first_batch, greedy_tokens, rows_in, tiles_in

SLOW = pytest.mark.slow
ALL_MODELS = [name if name == "gemma3" else pytest.param(name, marks=SLOW) for name in CHAT_MODELS]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chats():
    return [{"messages": messages} for messages in conversations()]


def colour_rows(count, folder="images"):
    return [{"image": path, "question": "what?", "answer": colour} for path, colour in coloured(count, folder)]


@pytest.mark.parametrize("name", CHAT_MODELS)
def test_tokens_and_pixels_are_those_of_transformers(name):
    _, batch = first_batch(write_model(name), chats(), task="chat", train_vision=True)
    assert rows_in(batch) == recorded()[name]["ids"]
    assert sketch("pixels", tiles_in(batch)) == pytest.approx(recorded()[name]["pixels"], rel=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ALL_MODELS)
def test_logits_and_greedy_tokens_are_those_of_transformers(name):
    job, batch = first_batch(write_model(name), chats(), task="chat")
    logits = bd.Runner(job.model).run(batch)["logits"][:, :-1][batch["labels"][:, 1:] >= 0]
    assert sketch("logits", logits) == pytest.approx(recorded()[name]["logits"], abs=2e-3)
    assert greedy_tokens("m", [messages[:-1] for messages in conversations()]) == recorded()[name]["greedy"]


@SLOW
@pytest.mark.sweep
@pytest.mark.parametrize("key", ["frozen tower", "whole"])
@pytest.mark.parametrize("name", CHAT_MODELS)
def test_two_steps_change_the_weights_as_in_transformers(name, key):
    changes = changes_after_steps(write_model(name), chats(), task="chat", train_vision=key == "whole")
    found, expected = np.array([sketch(own, changes[own]) for own in sorted(changes)]), np.array(recorded()[name][key])
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)
    assert not found[expected[:, 0] == 0].round(6).any()


@SLOW
@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_a_kept_cache_answers_as_a_new_one(name):
    """The first two prompts have the same ids, and one has an image across the end of a chunk."""
    first, second = write_image("a.png", 20, 20), write_image("b.png", 20, 20)
    prompts = [[user("is", first, "it")], [user("is", second, "it")], [user("a" * 249, first, "b" * 250, second)]]
    prompts.append([*prompts[-1], answer("no"), user("and", first)])
    expected = greedy_tokens(write_model(name), prompts)
    assert expected[0] != expected[1]
    assert greedy_tokens("m", prompts, is_conversation=True) == expected

    text = "".join(vision.TOKENS[token] for token in expected[2][:1])
    job, batch = first_batch("m", [{"messages": [*prompts[2], answer("z")]}], task="chat", max_length=1024)
    logits = bd.Runner(job.model).run(batch)["logits"][0, np.argmax(batch["labels"][0] >= 0) - 1]
    assert vision.TOKENS[logits.argmax()] == text


def data_url(path):
    return "data:image/png;base64," + base64.b64encode(Path(path).read_bytes()).decode()


def in_form(form, paths):
    """Each row asks "what?" after its image, and has the answer "this"."""

    def with_part(part):
        return {"messages": [{"role": "user", "content": [part, {"type": "text", "text": "what?"}]}, answer("this")]}

    plain = {"question": "what?", "answer": "this"}
    marked = [{"from": "human", "value": "<image>what?"}, {"from": "gpt", "value": "this"}]
    placeholder = with_part({"type": "image", "text": None, "index": 0})
    match form:
        case "placeholders":
            return lines(placeholder | {"images": [path]} for path in paths)
        case "llava":
            return lines({"id": path, "image": path, "conversations": marked} for path in paths)
        case "data urls":
            return lines(with_part({"type": "image_url", "image_url": {"url": data_url(path)}}) for path in paths)
        case "file urls":
            return lines(with_part({"type": "image", "url": Path(path).absolute().as_uri()}) for path in paths)
        case "other column":
            return write_csv(Path("a.csv"), ["Photo", "Question", "Answer"], [(p, "what?", "this") for p in paths])
        case "pillow":
            return [with_part({"type": "image", "image": Image.open(path)}) for path in paths]
        case "pillow list":
            return [placeholder | {"images": [Image.open(path)]} for path in paths]
        case "parquet":
            files = [[{"bytes": Path(path).read_bytes(), "path": "gone.png"}] for path in paths]
            pd.DataFrame([plain | {"images": own} for own in files]).to_parquet("a.parquet")
            return "a.parquet"
        case "parquet of single images":
            pd.DataFrame([plain | {"image": Path(path).read_bytes()} for path in paths]).to_parquet("a.parquet")
            return "a.parquet"
    folder = Path("set/train" if form == "splits" else "set")
    shutil.copytree("images", folder)
    lines((plain | {"file_name": Path(path).name} for path in paths), folder / "metadata.jsonl")
    if form == "splits":
        shutil.copytree(folder, "set/test")
    return "set"


FORMS = ["placeholders", "llava", "data urls", "file urls", "other column", "pillow", "pillow list", "parquet"]


@pytest.mark.parametrize("form", [*FORMS, "parquet of single images", "folder", "splits"])
def test_each_form_of_the_data_gives_the_same_batch(form):
    paths, options = [path for path, _ in coloured(3, "images")], {"task": "chat", "train_vision": True}
    rows = [{"messages": [user(path, "what?"), answer("this")]} for path in paths]
    _, expected = first_batch(write_model("qwen3_vl"), rows, **options)
    _, found = first_batch("m", in_form(form, paths), **options)
    assert found.keys() == expected.keys()
    assert all(np.array_equal(found[name], expected[name]) for name in expected)


def test_an_image_is_never_cut_and_takes_nothing_from_the_longest_length():
    wide = write_image("wide.png", 40, 40)
    rows = [{"messages": [user(wide, "a"), answer("b"), user(wide), answer("c")]}]
    _, whole = first_batch(write_model("idefics3"), rows, task="chat", train_vision=True)
    job, cut = first_batch("m", rows, task="chat", train_vision=True, max_length=60)
    assert len(rows_in(cut)[0]) > 60 and len(tiles_in(whole)) == 2 * len(tiles_in(cut)) == 20
    assert rows_in(whole)[0][: len(rows_in(cut)[0])] == rows_in(cut)[0]
    assert cut["labels"][0, -1] == vision.TOKENS.index("<end>")
    assert any("Cut off 1 of 1" in note for note in job.notes)


def test_the_spelling_of_an_image_token_stays_text():
    _, batch = first_batch(
        write_model("idefics3"),
        [{"messages": [user(write_image("a.png", 5, 5), "is <image> a tag"), answer("no")]}],
        task="chat",
        train_vision=True,
        image_size=12,
    )
    assert np.count_nonzero(batch["input_ids"] == vision.IMAGE_ID) == 4


def test_questions_about_one_image_stay_on_one_side_of_the_split():
    rows = [row | {"question": question} for row in colour_rows(20) for question in ("what?", "which?")]
    job = bd.prepare(write_model("gemma3"), rows, task="chat", train_vision=True, validation=0.3)
    training, validation = (
        {tile.tobytes() for batch in job.batches(4, held_out=side) for tile in tiles_in(batch)}
        for side in (False, True)
    )
    assert (len(training), len(validation)) == (14, 6) and not training & validation


def one(*parts, **columns):
    return [{"messages": [{"role": "user", "content": list(parts)}, answer("b")], **columns}]


IMAGE, PLACE = {"type": "image", "path": "a.png"}, {"type": "image"}


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (one(PLACE), {}, "row 1 .* marks the place of an image that the row lacks"),
        (one(PLACE, PLACE, images=["a.png"]), {}, "has 1 images, and the row's messages mark places for 2"),
        (one(IMAGE, images=["damaged.png"]), {}, "mark places for 0"),
        (one(PLACE, images=["gone.png"]), {}, "'images' names the image 'gone.png', which is no file"),
        (one(PLACE, images=["damaged.png"]), {}, "damaged.png' cannot be read"),
        (one(PLACE, images=["https://example.com/a.png"]), {}, "Benday downloads none"),
        (one(PLACE, images=["data:image/png;base64,a"]), {}, "data: URL that cannot be read"),
        (one({"type": "video", "path": "a.mp4"}), {}, "neither text nor an image"),
        ([{"messages": [user("a"), user("a.png") | {"role": "assistant"}]}], {}, "an image in an answer"),
        (one({"type": "text", "text": "a"}), {"train_vision": True}, "has no images"),
        (one({"type": "text", "text": "a"}), {"validation": one(IMAGE)}, "the training data has none"),
        (one(IMAGE), {"image_size": 64}, "takes images of 12 pixels"),
        (one(IMAGE), {"teacher": "m"}, "reads no images"),
        (one(IMAGE), {"augment": "flip"}, "augment"),
        (one(IMAGE), {"task": "lm", "train_vision": True}, "is for the task chat"),
        ([{"prompt": [user("a.png")], "chosen": "a", "rejected": "b"}], {"task": "dpo"}, "only the task chat reads"),
        ([{"prompt": "a", "image": "a.png", "chosen": "a", "rejected": "b"}], {"task": "dpo"}, "Only the task chat"),
        ([{"prompt": "a", "image": "a.png"}], {"task": "grpo", "reward": lambda **_: [0]}, "Only the task chat"),
    ],
)
def test_what_cannot_be_learned_is_refused(rows, options, message):
    write_image("a.png", 9, 9)
    Path("damaged.png").write_bytes(Path("a.png").read_bytes()[:60])
    with pytest.raises(bd.Error, match=message):
        bd.prepare(write_model("gemma3"), rows, **{"task": "chat"} | options)


def test_a_model_without_a_tower_refuses_images():
    path, model = write_image("a.png", 9, 9), byte_model()
    for rows in (one(IMAGE), [{"image": path, "question": "a", "answer": "b"}]):
        with pytest.raises(bd.InputError, match=r"only for a .*vision"):
            bd.prepare(model, rows, task="chat")
    with pytest.raises(bd.Error, match="vision"):
        bd.predict(
            bd.prepare(model, [{"question": "a", "answer": "b"}], task="chat").model, [{"prompt": "a", "image": path}]
        )
    done = command("generate", model, "--image", path, "what?")
    assert done.returncode == 2 and "Images need a vision-language model" in done.stderr


def test_a_template_that_drops_images_is_refused():
    Path(write_model("gemma3"), "chat_template.jinja").write_text(vision.template_for("gemma3").replace("<open>", ""))
    with pytest.raises(bd.InputError, match="drops or adds an image"):
        bd.prepare("m", chats(), task="chat")


@pytest.mark.parametrize("output", ["tuned.onnx", "tuned.gguf"])
def test_a_format_with_no_place_for_the_tower_is_refused(output):
    with pytest.raises(bd.ModelError, match="no place for a vision tower"):
        bd.finetune(bd.prepare(write_model("idefics3"), chats(), task="chat"), output)


@SLOW
def test_images_of_many_sizes_share_a_few_compiles_and_each_is_encoded_once(monkeypatch):
    rows, encoded, shapes = colour_rows(35), [], set()
    encode, load = ImageEncoder._encoded, Engine.load

    def counted(self, entry_point, arrays):
        shapes.add((entry_point.purpose, *(array.shape for array in arrays.values())))
        return load(self, entry_point, arrays)

    monkeypatch.setattr(ImageEncoder, "_encoded", lambda *given: encoded.append(given[1]) or encode(*given))
    job = bd.prepare(write_model("qwen3_vl"), rows + rows[:5], task="chat")
    monkeypatch.setattr(Engine, "load", counted)
    result = bd.finetune(job, "tuned", epochs=3)
    assert sorted(encoded) == list(range(35))
    assert 0 < sum(purpose == "run" for purpose, *_ in shapes) <= 4

    monkeypatch.setattr(features, "SHARE_OF_DISK", 0)
    with pytest.warns(UserWarning, match="encoded each time"):
        again = bd.finetune(bd.prepare("m", rows + rows[:5], task="chat"), "again", epochs=3)
    assert again["validation"] == result["validation"]


@SLOW
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("idefics3", ["--image-size", 12]),
        ("gemma3", ["--lora", 8, "--format", "peft", "--train-vision"]),
        ("qwen3_vl", ["--lora", 8, "--dora", "--train-vision", "--dtype", "bfloat16", "--image-size", 12]),
    ],
)
def test_a_model_learns_answers_that_depend_on_the_image(name, flags, monkeypatch):
    lines(colour_rows(60))
    new = colour_rows(6, "new")
    flags = [*flags, "--validation", lines(new, "new.jsonl"), "--steps", 300, "--lr", 0.005, "--precision", "float32"]
    result = result_of("train", write_model(name), "a.jsonl", "--task", "chat", "-o", "tuned", *flags, cwd=".")
    assert result["validation"]["accuracy"] == 1 and not result["cautions"]
    loss = result.get("written_loss", result["validation"]["loss"])
    assert bd.evaluate("tuned", "new.jsonl")["loss"] == pytest.approx(loss, rel=1e-3)
    assert bd.predict("tuned", "new.jsonl")["prediction"] == [row["answer"] for row in new]
    assert command("generate", "tuned", "--image", new[1]["image"], "what?").stdout == "green\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("what?\n"))
    assert command("generate", "tuned", "--image", new[2]["image"]).stdout == "blue\n"
    assert 'pipeline_tag: "image-text-to-text"' in Path("tuned/README.md").read_text()


@SLOW
def test_a_run_resumes_exactly_and_only_on_the_same_images():
    rows, options = colour_rows(12), {"steps": 6, "lr": 0.01, "precision": "bfloat16"}

    def tuned(output, **more):
        job = bd.prepare("m", rows, task="chat", lora=2, base_bits=8)
        bd.finetune(job, output, **options, **more)
        return load_file(f"{output}/model.safetensors")

    write_model("qwen3_vl")
    whole = tuned("whole")
    with pytest.raises(KeyboardInterrupt):
        tuned(
            "resumed",
            checkpoint="state",
            callbacks=[lambda info: info["step"] == 4 and signal.raise_signal(signal.SIGINT)],
        )
    shutil.copy("state", "same state")
    resumed = tuned("resumed", checkpoint="state")
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)
    write_image(rows[0]["image"], 8, 8, "blue")
    with pytest.raises(bd.Error, match="set"):
        tuned("other", checkpoint="same state")


def test_an_adapter_whose_tower_part_is_zero_stays_a_text_model():
    job = bd.prepare(write_model("gemma3"), chats(), task="chat", lora=2, train_vision=True)
    bd.export(job.model, "adapter", format="peft")
    assert "image_tiles" not in bd.load("adapter").inputs
    tensors = load_file("adapter/adapter_model.safetensors")
    name = next(name for name in tensors if "vision_tower" in name and "lora_B" in name)
    save_file(tensors | {name: tensors[name] + 1}, "adapter/adapter_model.safetensors")
    Path("adapter/benday.json").unlink()
    bd.export("adapter", "merged")
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("m", "merged"))
    (changed,) = (key for key in before if not np.array_equal(before[key], after[key]))
    assert changed.endswith(name.partition("vision_tower.")[2].replace(".lora_B", ""))


def test_the_size_of_images_is_written_where_the_processor_has_its_settings():
    own = Path(write_model("qwen3_vl"), "preprocessor_config.json")
    Path("m/processor_config.json").write_text(json.dumps({"image_processor": json.loads(own.read_text()), "a": 1}))
    own.unlink()
    job, batch = first_batch("m", chats(), task="chat", image_size=8, train_vision=True)
    assert batch["tile_places"][0, 0, 2:4].tolist() == [1, 3]
    bd.export(job.model, "written")
    settings = json.loads(Path("written/processor_config.json").read_text())
    assert settings["a"] == 1 and settings["image_processor"]["size"] == {"shortest_edge": 64, "longest_edge": 64}
