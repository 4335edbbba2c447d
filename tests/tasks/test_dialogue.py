"""`benday generate` with no prompt holds a conversation, whose answers are those of a model that keeps no cache."""

import io
import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.generation.generator import Generator
from benday.generation.sampling import Sampling
from benday.runtime.engine import Engine
from benday.runtime.machine import Machine
from benday.tasks.jobs.dialogue import Dialogue
from benday.tasks.jobs.generating import Generation
from support.byte_model import TOKENS, TURNS, byte_model
from support.helpers import command

#: It marks the last message, so each turn changes the text of the one before.
REWRITING = TURNS.replace("{{ m.content }}", "{{ '!' if loop.last }}{{ m.content }}")
LETTERS = [f"<0x{byte:02X}>" for byte in range(ord("a"), ord("z") + 1)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tokens_read(monkeypatch):
    counts, run = [], Engine.run

    def counting(engine, entry_point, batch):
        counts.append(batch["step_ids"].size)
        return run(engine, entry_point, batch)

    monkeypatch.setattr(Engine, "run", counting)
    return counts


def speaker(template=TURNS, context=None):
    """A model that writes nothing but letters."""
    model = byte_model(template)
    others = [number for number, token in enumerate(TOKENS) if token not in LETTERS]
    Path(model, "generation_config.json").write_text(json.dumps({"eos_token_id": 2, "suppress_tokens": others}))
    settings = json.loads(Path(model, "tokenizer_config.json").read_text())
    Path(model, "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": context}))
    return model


def piped(monkeypatch, text, *arguments):
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
    return command("generate", "m", "--max-new-tokens", 6, *arguments)


def answer_without_cache(*texts, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return bd.generate("m", messages, max_new_tokens=6)[0]


@pytest.mark.parametrize("template", [TURNS, pytest.param(REWRITING, marks=pytest.mark.slow)])
def test_piped_lines_are_the_turns_of_one_conversation(template, monkeypatch, tokens_read):
    speaker(template)
    done = piped(monkeypatch, "first\n\nsecond\r\n", "--system", "Be brief and be kind.")
    first, second = done.stdout.splitlines()
    assert tokens_read.count(32) <= 4  # the two prompts fill two chunks and three
    assert first == answer_without_cache("first", system="Be brief and be kind.")
    assert second == answer_without_cache("first", first, "second", system="Be brief and be kind.")
    assert command("generate", "m", "first", "--system", "Be brief and be kind.", "--max-new-tokens", 6).stdout == (
        f"{first}\n"
    )


def two_steps(runner, prompt):
    runner.reserve([prompt], 2)
    return [runner.prefill(0, prompt, None), runner.decode({0: 7})[0]]


@pytest.mark.slow
def test_the_logits_are_those_of_a_fresh_cache_whatever_came_before(tokens_read):
    model, random = bd.load(speaker()), np.random.default_rng(0)
    keeping, fresh = (Generator(model, {}, lambda: None, Machine(), keeps).runner for keeps in (True, False))
    prompt = []
    # Shorter than a chunk, longer, the same again, rewritten, shortened, and beyond the cache's capacity.
    for kept, added, most_read in ((0, 5, 32), (5, 60, 64), (65, 0, 32), (40, 50, 64), (33, 0, 32), (33, 120, 128)):
        prompt = prompt[:kept] + random.integers(len(TOKENS), size=added).tolist()
        tokens_read.clear()
        found = two_steps(keeping, prompt)
        assert sum(tokens_read) - 1 <= most_read
        np.testing.assert_allclose(found, two_steps(fresh, prompt), atol=1e-4)


@pytest.mark.slow
def test_a_full_context_forgets_the_oldest_turns_and_keeps_the_system_message(monkeypatch):
    speaker(context=90)
    done = piped(monkeypatch, f"one\ntwo\nthree\n{'x' * 100}\n", "--system", "s")
    assert "forgets 4 old messages" in done.stderr
    assert done.stdout.splitlines()[2:] == [answer_without_cache("three", system="s")]
    assert (done.returncode, "context is 90. Shorten it" in done.stderr) == (2, True)


@pytest.mark.slow
def test_a_conversation_goes_on_after_ctrl_c_in_a_step(monkeypatch):
    dialogue = Dialogue(Generation(speaker(), Sampling(), None, Machine(), is_conversation=True), None, 6)
    answer, run = dialogue.answer("first"), Engine.run
    begun = next(answer) + next(answer)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return run(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "run", interrupted)
        next(answer)
    assert "".join(dialogue.answer("second")) == answer_without_cache("first", begun, "second")


@pytest.mark.parametrize(
    ("template", "arguments", "message"),
    [
        (None, [], "no chat template"),
        (TURNS, ["--raw"], "Give a prompt"),
        (TURNS.replace("in messages", "in messages if m.role != 'system'"), ["--system", "s"], "drops the system"),
        (TURNS, ["--chat-template-kwargs", '{"enable_thinking": false}'], "never reads 'enable_thinking'"),
    ],
)
def test_a_conversation_that_cannot_be_held_is_refused(template, arguments, message, monkeypatch):
    speaker(template)
    done = piped(monkeypatch, "", *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)
