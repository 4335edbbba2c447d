"""hf:// addresses, against a stand-in for the hub's client that keeps files as its cache does."""

import json
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import benday as bd
from support.checkpoints import write_recorded
from support.gguf_files import write_gguf
from support.helpers import normal, parse
from support.text_models import save_tokenizer, transformer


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
        try_to_load_from_cache=lambda *_, revision: None,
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
        assert model.onnx_graph.file_beside("tokenizer.json")
        hub.list_repo_files = unreachable
    assert sorted(each.name for each in (tmp_path / "blobs").iterdir()) == [
        "onnx-net.onnx",
        "onnx-weights.bin",
        "tokenizer.json",
    ]


def test_a_repository_of_gguf_files_lists_them_and_fetches_the_one_named(hub, tmp_path):
    (folder := tmp_path / "remote/quantized").mkdir()
    write_gguf(folder / "model-Q8_0.gguf", split_max_tensors=6)
    write_gguf(folder / "model-Q4_0.gguf")
    shutil.rmtree(tmp_path / "remote/onnx")
    with pytest.raises(bd.ModelError, match=r"Q4_0.gguf, quantized/model-Q8_0-00001-of-00002.gguf. Name one"):
        bd.load("hf://owner/repository")
    model = bd.load("hf://owner/repository@v1/quantized/model-Q8_0-00001-of-00002.gguf")
    assert len(list((tmp_path / "blobs").iterdir())) == 2
    bd.Trainer(bd.lora(model), bd.CrossEntropy("logits")).export(tmp_path / "adapter", format="peft")
    assert bd.load(tmp_path / "adapter").encodings == model.encodings
    bd.export(tmp_path / "adapter", tmp_path / "adapter.gguf", format="gguf-lora")  # which reads the base again
    assert hub.revisions == {"v1"}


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
        assert bd.load("hf://owner/repository/cpu").onnx_graph.file_beside("tokenizer.json")
        hub.list_repo_files = unreachable


def test_a_cache_that_lacks_the_model_is_not_taken_for_the_repository(hub):
    hub.hf_hub_download("owner/repository", "tokenizer.json", "main", local_files_only=False)
    hub.list_repo_files = unreachable
    with pytest.raises(bd.ModelError, match=r"no route.* the cache has no ONNX file"):
        bd.load("hf://owner/repository")


def test_only_what_a_checkpoint_needs_is_fetched_and_then_works_offline(hub, tmp_path):
    shutil.rmtree(tmp_path / "remote/onnx")
    with pytest.raises(bd.ModelError, match="pickle"):
        bd.load("hf://owner/repository")
    write_recorded(tmp_path / "remote", "BertModel", model_type="mamba")
    with pytest.raises(bd.ModelError, match="mamba"):
        bd.load("hf://owner/repository@old")
    assert [each.name for each in (tmp_path / "blobs").iterdir()] == ["config.json"]
    write_recorded(tmp_path / "remote", "BertModel")
    for name in ("vocab.txt", "modeling.py", "tf_model.h5"):
        (tmp_path / "remote" / name).touch()
    for _ in range(2):
        model = bd.load("hf://owner/repository@v2")
        hub.list_repo_files = unreachable
    assert {each.name for each in (tmp_path / "blobs").iterdir()} == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    }
    assert "only the settings that are in the cache: config.json, tokenizer.json." in model.load_warnings[0]
    bd.Trainer(bd.lora(model), bd.MSE("pooler_output")).export(tmp_path / "adapter", format="peft")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("owner/repository", "v2")
    assert bd.load(tmp_path / "adapter").parameters


def test_a_repository_stands_for_its_checkpoint_if_benday_builds_that(hub, tmp_path):
    write_recorded(tmp_path / "remote", "BertForMaskedLM")
    assert "cls.predictions.bias" in bd.load("hf://owner/repository").parameters
    assert not (tmp_path / "blobs/onnx-net.onnx").exists()
    assert list(bd.load("hf://owner/repository/onnx/net.onnx").parameters) == ["w"]
    for revision, settings in (("type", {"model_type": "mamba"}), ("class", {"architectures": ["BertForRiddles"]})):
        write_recorded(tmp_path / "remote", "BertForMaskedLM", **settings)
        assert list(bd.load(f"hf://owner/repository@{revision}").parameters) == ["w"]


def test_an_onnx_file_of_only_the_transformer_is_not_taken_for_the_embedding_model(hub, tmp_path):
    save_tokenizer(tmp_path / "remote/tokenizer.json")
    transformer().save(tmp_path / "remote/onnx/net.onnx")
    modules = [{"type": f"sentence_transformers.models.{name}", "path": name} for name in ("Pooling", "Dense")]
    (tmp_path / "remote/modules.json").write_text(json.dumps(modules))
    (tmp_path / "texts.txt").write_text("the film")
    with pytest.raises(bd.ModelError, match="puts Pooling, Dense after that"):
        bd.predict("hf://owner/repository/onnx/net.onnx", tmp_path / "texts.txt")


def test_the_sentencepiece_model_is_written_with_the_result(hub, tmp_path):
    write_recorded(tmp_path / "remote", "LlamaModel")
    (tmp_path / "remote/tokenizer.model").write_bytes(b"pieces")
    bd.Trainer(bd.load("hf://owner/repository"), bd.MSE("last_hidden_state")).export(
        tmp_path / "out", format="transformers"
    )
    assert (tmp_path / "out/tokenizer.model").read_bytes() == b"pieces"


def test_a_gated_repository_says_to_ask_for_access(hub):
    class GatedRepoError(Exception):
        pass

    def refuse(*_, **__):
        raise GatedRepoError

    hub.hf_hub_download = refuse
    with pytest.raises(bd.ModelError, match="Ask for access"):
        bd.load("hf://owner/repository")
