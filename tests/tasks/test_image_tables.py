"""Images that a table lists, and their random changes."""

import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import benday as bd
from benday.cli import app
from benday.data.processors.image import ImageSettings
from support.helpers import assert_same, perceptron, result_of, train
from support.sample_files import image_model, lines, measurements, write_csv, write_photos


@pytest.fixture(autouse=True)
def listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image_model("n,3,8,8").save("m.onnx")
    files = sorted(each for each in write_photos(Path("set")).rglob("*.*") if each.stem.isdigit())
    return [[each.relative_to("set").as_posix(), each.parent.name] for each in files]


def everything_in(data, **options):
    return next(bd.prepare("m.onnx", data, validation=data, **options).batches(40, held_out=True))


@pytest.mark.parametrize("form", ["beside", "from here", "absolute", "backslashes", "lines"])
def test_a_table_gives_what_the_folders_give(form, listed):
    spell = {
        "from here": lambda path: f"set/{path}",
        "absolute": lambda path: Path("set", path).absolute(),
        "backslashes": lambda path: path.replace("/", "\\"),
    }.get(form, str)
    if form == "lines":
        data = lines(({"Label": label, "picture": path} for path, label in listed), "set/a.jsonl")
    else:
        rows = ([number, spell(path), label] for number, (path, label) in enumerate(listed))
        data = write_csv(Path("set/a.csv"), ["id", "File Name", "label"], rows)
    assert_same(everything_in(data), everything_in("set/photos"))


@pytest.mark.parametrize(
    ("header", "last", "message"),
    [
        (["path", "label"], ["photos/red/99.png", "red"], "[Ll]ine 42.*no file"),
        (["path", "label"], ["", "red"], "[Ll]ine 42"),
        (["path", "label"], ["photos/red/notes.txt", "red"], "notes.txt"),
        (["path", "label", "mask"], ["photos/red/0.png", "red"], "Remove the others"),
    ],
)
def test_faults_in_a_table_of_images(header, last, message, listed):
    rows = ([*row, row[0]][: len(header)] for row in [*listed, last])
    with pytest.raises(bd.InputError, match=message):
        bd.prepare("m.onnx", write_csv(Path("set/a.csv"), header, rows))


@pytest.mark.slow
def test_listed_images_are_classified_and_regressed(listed):
    data = write_csv(
        Path("set/a.csv"), ["path", "label", "redness"], ([*row, 2.5 * (row[1] == "red")] for row in listed)
    )
    result_of("train", "m.onnx", data, "--lr", 0.02, "--augment", "flip", "--augment", "crop", "-o", "a.onnx", cwd=".")
    found = bd.predict("a.onnx", data)
    assert [list(each) for each in zip(found["path"], found["prediction"], strict=True)] == listed
    bd.finetune(bd.prepare("m.onnx", data, task="regress", label="redness"), "b.onnx", lr=0.05, steps=100)
    assert bd.evaluate("b.onnx", data)["pearson"] > 0.95


def gradients():
    """Each image's red says where a pixel is from left to right, and its green from top to bottom."""
    across, down = np.meshgrid(*[np.arange(0, 256, 4, np.uint8)] * 2)
    for number in range(40):
        Path("ramps", str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.dstack([across, down, down])).save(f"ramps/{number % 2}/{number}.png")
    return "ramps"


def test_flips_and_crops_follow_the_seed_and_epoch_and_spare_held_out_rows():
    plain = everything_in(gradients())["x"][0]

    def seen(augment, seed=0, **options):
        job = bd.prepare("m.onnx", "ramps", validation="ramps", augment=augment, seed=seed)
        return np.concatenate([each["x"] for each in job.batches(7, **options)])

    is_same, is_flipped = ((seen("flip") == each).all((1, 2, 3)) for each in (plain, plain[..., ::-1]))
    assert (is_same ^ is_flipped).all()
    assert 10 < is_flipped.sum() < 30
    areas = (np.ptp(seen("crop")[:, :2], axis=(2, 3)) / np.ptp(plain[:2], axis=(1, 2))).prod(1)
    assert 0.47 < areas.min() < 0.6
    assert 0.9 < areas.max() < 1.02
    both = ["flip", "crop"]
    np.testing.assert_array_equal(seen(both), seen(both[::-1]))
    assert len({np.sort(each, axis=None).tobytes() for each in (seen(both), seen(both, 1), seen(both, epoch=1))}) == 3
    assert (seen(both, held_out=True) == plain).all()


def test_changes_that_cannot_be_made_are_refused():
    with pytest.raises(bd.InputError, match="no augmentation 'flips'"):
        bd.prepare("m.onnx", "set/photos", augment="flips")
    with pytest.raises(bd.InputError, match="changes image files"):
        bd.prepare(perceptron(), measurements(Path("a.csv"), lambda x: x[:, 0])[0], augment="flip")


def test_a_resume_within_an_epoch_sees_the_same_changes(monkeypatch):
    train(line := "m.onnx set/photos --epochs 3 --batch-size 6 --augment flip --augment crop")
    whole, step = bd.load("out.onnx").parameters, bd.Trainer.step
    Path("out.onnx").unlink()

    def interrupting(trainer, batch):
        if trainer.step_count == 7:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, batch)

    with monkeypatch.context() as patch:
        patch.setattr(bd.Trainer, "step", interrupting)
        CliRunner().invoke(app, ["train", *line.split(), "--checkpoint", "state", "-o", "out.onnx"])
    assert (Path("state").exists(), Path("out.onnx").exists()) == (True, False)
    with pytest.raises(bd.InputError, match="another training set"):
        train(f"{line.removesuffix(' --augment crop')} --checkpoint state")
    train(f"{line} --checkpoint state")
    assert_same(bd.load("out.onnx").parameters, whole)


def test_the_next_batch_is_decoded_while_this_one_is_used(monkeypatch):
    job, pixels, decoded = bd.prepare("m.onnx", "set/photos"), ImageSettings.pixels, threading.Semaphore(0)
    monkeypatch.setattr(ImageSettings, "pixels", lambda *arguments: (pixels(*arguments), decoded.release())[0])
    batches = job.batches(4)
    next(batches)
    assert all(decoded.acquire(timeout=60) for _ in range(8))
    assert not decoded.acquire(blocking=False)
