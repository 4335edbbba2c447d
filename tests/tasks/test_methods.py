"""Preferences, rewards, distillation and retrieval train as in TRL and sentence-transformers, however they are run."""

import pytest

import benday as bd
from support import method_cases as cases
from support.launching import succeeds

SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", cases.CASES)
def test_losses_and_gradients_are_the_recorded_ones(name):
    cases.write_files(name)
    cases.assert_same_training(cases.train(name), cases.recorded(name))


@SLOW
@pytest.mark.sweep
@pytest.mark.parametrize("micro_batches", [2, 3])
@pytest.mark.parametrize("name", cases.CASES)
def test_micro_batches_change_nothing(name, micro_batches):
    cases.write_files(name)
    cases.assert_same_training(cases.train(name, micro_batches=micro_batches), cases.recorded(name))


@SLOW
@pytest.mark.parametrize(("name", "micro_batches"), [(name, 1) for name in cases.CASES] + [("negatives", 2)])
def test_ranks_change_nothing(name, micro_batches):
    cases.write_files(name)
    succeeds(2, ".", name, str(micro_batches), script="method_cases.py")


@SLOW
@pytest.mark.parametrize("name", ["dpo", "kto", "grpo", "chat teacher", "classify teacher"])
def test_the_least_memory_limit_changes_nothing(name):
    cases.write_files(name)
    limit, found = 1, None
    while not found:
        try:
            found = cases.train(name, memory_limit=limit)
        except bd.MemoryLimitError as error:
            assert error.minimum_bytes > limit
            limit = error.minimum_bytes
    cases.assert_same_training(found, cases.recorded(name))


@SLOW
@pytest.mark.sweep
@pytest.mark.parametrize("name", ["dpo with dora", "kto", "grpo", "chat teacher", "classify teacher", "negatives"])
def test_offloading_changes_nothing(name, tmp_path):
    cases.write_files(name)
    cases.assert_same_training(cases.train(name, offload=tmp_path, micro_batches=2), cases.recorded(name))


@pytest.mark.parametrize("name", ["dpo", "grpo", "chat teacher", "classify teacher"])
def test_a_named_loss_that_would_be_ignored_is_refused(name):
    cases.write_files(name)
    with pytest.raises(bd.InputError, match="has a loss of its own"):
        cases.train(name, {"loss": "cross-entropy"})
