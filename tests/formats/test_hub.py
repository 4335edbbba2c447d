"""hf:// addresses, against a stand-in for the hub's client that keeps files as its cache does."""

import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import benday as bd
from support.helpers import normal, parse


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote, blobs = tmp_path / "remote", tmp_path / "blobs"
    (remote / "onnx").mkdir(parents=True)
    blobs.mkdir()
    model = parse("(float[4] x) => (float[4] y) { y = Add(x, w) }", w=normal(4))
    onnx.save(model, remote / "onnx/net.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    for name in ("onnx/net_quantized.onnx", "onnx/net_fp16.onnx", "tokenizer.json", "pytorch_model.bin"):
        (remote / name).write_text("{}")

    def download(_, file, revision, local_files_only):
        """Each blob has a folder of its own, as in the store that repositories share."""
        if not (link := tmp_path / "models--owner--repository/snapshots" / revision.replace("/", "") / file).exists():
            assert not local_files_only
            (folder := blobs / (name := file.replace("/", "-"))).mkdir(exist_ok=True)
            (folder / name).write_bytes((remote / file).read_bytes())
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(folder / name)
        client.revisions.add(revision)
        return str(link)

    client = SimpleNamespace(
        list_repo_files=lambda _, revision: [str(each.relative_to(remote)) for each in remote.rglob("*.*")],
        hf_hub_download=download,
        constants=SimpleNamespace(HF_HUB_CACHE=str(tmp_path)),
        revisions=set(),
    )
    monkeypatch.setitem(sys.modules, "huggingface_hub", client)
    return client


def unreachable(_, revision):
    raise ConnectionError("no route")


def test_the_float_file_its_data_and_its_tokenizer_are_fetched_and_then_work_offline(hub, tmp_path):
    for _ in range(2):
        model = bd.load("hf://owner/repository")
        np.testing.assert_array_equal(model.parameters["w"], normal(4))
        assert model._document.companion("tokenizer.json")
        hub.list_repo_files = unreachable
    assert sorted(each.name for each in (tmp_path / "blobs").iterdir()) == [
        "onnx-net.onnx",
        "onnx-weights.bin",
        "tokenizer.json",
    ]


def test_what_cannot_be_fetched_is_explained(hub, tmp_path):
    with pytest.raises(bd.InputError, match="hf://OWNER/REPO"):
        bd.load("hf://repository")
    with pytest.raises(bd.ModelError, match=r"no file 'net.onnx'.*onnx/net.onnx"):
        bd.load("hf://owner/repository/net.onnx")
    (tmp_path / "remote/other.onnx").write_text("")
    with pytest.raises(bd.ModelError, match="Name one"):
        bd.load("hf://owner/repository")
    for each in (tmp_path / "blobs").glob("*/*"):
        each.unlink()
    hub.list_repo_files = unreachable
    with pytest.raises(bd.ModelError, match="no route"):
        bd.load("hf://owner/repository")


@pytest.mark.parametrize(
    ("suffix", "revision"), [("@v1", "v1"), ("@refs/pr/7/onnx/net.onnx", "refs/pr/7"), ("@a%2Fb/onnx", "a/b")]
)
def test_all_files_come_from_the_revision(suffix, revision, hub):
    assert bd.load(f"hf://owner/repository{suffix}").parameters
    assert hub.revisions == {revision}


def test_a_model_in_any_folder_has_its_tokenizer_also_offline(hub, tmp_path):
    (tmp_path / "remote/cpu").mkdir()
    (tmp_path / "remote/onnx").rename(tmp_path / "remote/cpu/small")
    for _ in range(2):
        assert bd.load("hf://owner/repository/cpu")._document.companion("tokenizer.json")
        hub.list_repo_files = unreachable


def test_a_cache_that_lacks_the_model_is_not_taken_for_the_repository(hub):
    hub.hf_hub_download("owner/repository", "tokenizer.json", "main", local_files_only=False)
    hub.list_repo_files = unreachable
    with pytest.raises(bd.ModelError, match=r"no route.* the cache has no ONNX file"):
        bd.load("hf://owner/repository")
