"""A setting that transformers does not read for an architecture changes nothing."""

import onnx

import benday as bd
from support.checkpoints import write_recorded


def test_modernbert_has_rotary_positions_whatever_its_config_calls_them(tmp_path):
    usual = write_recorded(tmp_path / "usual", "ModernBertModel")
    renamed = write_recorded(tmp_path / "renamed", "ModernBertModel", position_embedding_type="sans_pos")
    for folder in (usual, renamed):
        bd.load(folder).save(folder / "model.onnx")
    assert onnx.load(renamed / "model.onnx").graph == onnx.load(usual / "model.onnx").graph
