"""From prompts to text, in Python and on the command line."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.data.processors.text import TextSettings
from benday.generation.sampling import Sampling
from benday.runtime.machine import Machine
from benday.tasks.jobs.generating import Generation
from benday.tasks.jobs.text_generator import TextGenerator
from support.byte_model import TOKENS, TURNS, byte_model
from support.checkpoints import VOCABULARY, write_recorded
from support.helpers import command
from support.sample_files import lines
from support.text_models import WORDS, save_tokenizer, transformer, write_tokenizer

SLOW = pytest.mark.slow
NAMES = ["<pad>", "<s>", "</s>", "<end>", "user", "assistant", *(f"w{number}" for number in range(6, VOCABULARY))]
TEMPLATE = (
    "{% for each in messages %}{{ each.role }} {{ each.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def writer(name="MistralForCausalLM", template=None, **settings):
    write_recorded("m", name)
    write_tokenizer("m/tokenizer.json", NAMES, NAMES[:4], "<pad>", "<s> $A")
    Path("m/tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    Path("m/generation_config.json").write_text(
        json.dumps({"eos_token_id": 2, "suppress_tokens": [0, 1, 2, 3]} | settings)
    )
    return "m"


def greedy(model, words, count):
    """By the scores of whole rows."""
    runner, ids = bd.Runner(bd.load(model)), list(map(NAMES.index, words.split()))
    for _ in range(count):
        row = np.array([[*ids, *[0] * (14 - len(ids))]])
        ids.append(
            4
            + runner.run({"input_ids": row, "attention_mask": np.ones_like(row)})["logits"][
                0, len(ids) - 1, 4:
            ].argmax()
        )
    return " ".join(NAMES[each] for each in ids[-count:])


def test_the_text_is_greedy_and_stops_at_an_end_token():
    expected = greedy(writer(), "<s> w7 w9", 6).split()
    assert bd.generate("m", "w7 w9", max_new_tokens=6)[0].split() == expected
    last = next(each for each in expected if each != expected[0])
    writer(eos_token_id=[2, NAMES.index(last)], num_beams=3)
    with pytest.warns(UserWarning, match="num_beams = 3"):
        assert bd.generate("m", ["w7 w9"], max_new_tokens=6)[0].split() == expected[: expected.index(last)]


@SLOW
def test_prompts_keep_their_order_and_their_draws():
    model, prompts = bd.load(writer()), [" ".join(NAMES[6 + n % 9 : 7 + n % 9 + n % 5]) for n in range(18)]
    together = bd.generate(model, prompts, max_new_tokens=4)
    assert [each.strip() for each in together[::4]] == [greedy("m", f"<s> {each}", 4) for each in prompts[::4]]
    first, again, other = (bd.generate(model, ["w7"] * 2, max_new_tokens=9, temperature=2, seed=n) for n in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]
    assert bd.generate(model, []) == []


@SLOW
def test_prompts_go_through_the_template():
    model, messages = bd.load(writer(template=TEMPLATE)), [{"role": "user", "content": "w8"}]
    expected = [greedy("m", "user w8 <end> assistant", 5)]
    assert (
        bd.generate(model, [messages], max_new_tokens=5) == bd.generate(model, messages, max_new_tokens=5) == expected
    )
    assert bd.generate(model, ["w8"], max_new_tokens=5) == expected
    assert Generation(model, Sampling(), None, Machine())._generator.ends == {2, NAMES.index("<end>")}

    continued = [f" {greedy('m', '<s> w8', 5)}"]
    assert continued != expected
    assert bd.generate(model, ["w8", "<s> w8"], max_new_tokens=5, raw=True) == continued * 2
    assert command("generate", "m", "w8", "--raw", "--max-new-tokens", 5).stdout == f"{continued[0]}\n"
    with pytest.raises(bd.InputError, match="raw turns off"):
        bd.generate(model, messages, raw=True)
    model = model.with_pretrained(replace(model.pretrained, processor_config={"task": "lm"}))
    assert bd.generate(model, ["w8"], max_new_tokens=5) == continued
    assert bd.generate(model, messages, max_new_tokens=5) == expected


def test_an_answer_comes_without_what_the_template_puts_around_it():
    model = byte_model(TURNS.replace("{{ m.content }}", "{{ '<think></think>' if m.role != 'user' }}{{ m.content }}."))
    text_generator = Generation(model, Sampling(), None, Machine())._generator
    for written, text in (("<think> </think> ▁▁ <0x61> <0x2E>", "  a"), ("▁ <0x2E> <0x61> <0x2E>", " .a")):
        answer = list(map(TOKENS.index, [*written.split(), "<close>"]))
        assert text_generator.text_of(answer) == "".join(text_generator.pieces(iter(answer))) == text


@SLOW
def test_a_tuned_model_predicts_its_answers_alone():
    template = TURNS.replace("{{ m.content }}<close>", "{{ '<think></think>' if m.role != 'user' }}{{ m.content }}###")
    data = lines([{"prompt": "a<close>", "completion": " x"}, {"prompt": "b", "completion": "y\n"}])
    bd.finetune(bd.prepare(byte_model(template), data, task="chat", validation=0), "out", steps=200, lr=0.02)
    assert bd.predict("out", data)["prediction"] == bd.generate("out", ["a<close>", "b"]) == [" x", "y\n"]


@SLOW
def test_an_exported_file_keeps_its_generation_settings():
    writer("BartForConditionalGeneration", forced_bos_token_id=7, forced_eos_token_id=9, no_repeat_ngram_size=1)
    (text,) = bd.generate("m", ["w10 w11"], max_new_tokens=6)
    assert (text.split()[0], text.split()[-1], len(set(text.split()[:-1]))) == ("w7", "w9", 5)
    bd.load("m").save("model.onnx")
    Path("m/tokenizer.json").rename("tokenizer.json")
    assert bd.generate("model.onnx", ["w10 w11"], max_new_tokens=6) == [text]


@SLOW
def test_a_trainers_weights_answer():
    model = bd.lora(bd.load(writer()), rank=8)
    trainer, row = bd.Trainer(model, bd.CrossEntropy("logits"), bd.Adam(lr=0.01)), np.array([[1, 7, 8, 9, 10]])
    for _ in range(200):
        trainer.step({"input_ids": row, "attention_mask": np.ones_like(row), "labels": np.array([[7, 8, 9, 10, 11]])})
    text = TextSettings(Path("m/tokenizer.json").read_text(), 8)
    assert TextGenerator.of_trainer(trainer, text).texts([[1, 7]], 4) == ["w8 w9 w10 w11"]


@SLOW
def test_any_other_decoder_reads_whole_rows():
    transformer(causal=True).save("decoder.onnx")
    save_tokenizer("tokenizer.json")
    assert set(bd.generate("decoder.onnx", ["the film"], max_new_tokens=5)[0].split()) <= set(WORDS)


@SLOW
def test_the_end_of_the_positions_is_reported():
    writer("GPT2LMHeadModel")
    with pytest.warns(UserWarning, match="positions for only 14 tokens"):
        assert [len(each.split()) for each in bd.generate("m", ["w7 " * 10, "w7"])] == [4, 13]
    with pytest.raises(bd.InputError, match="Prompt 2 has 21 tokens"):
        bd.generate("m", ["w7", "w7 " * 20])


def test_bad_prompts_are_refused():
    with pytest.raises(bd.InputError, match="content is None"):
        bd.generate(byte_model(), [{"role": "user", "content": None}])
    model = bd.load(writer())
    for prompts in (3, [3], [[]], [["w7"]], [[{"content": "w7"}]], {"role": "user", "content": "w7"}):
        with pytest.raises(bd.InputError, match="Give a"):
            bd.generate(model, prompts)
    with pytest.raises(bd.InputError, match="no chat template"):
        bd.generate(model, [[{"role": "user", "content": "w7"}]])
    with pytest.raises(bd.InputError, match="max_new_tokens"):
        bd.generate(model, ["w7"], max_new_tokens=0)


def test_text_streams_in_whole_characters():
    """As Llama's tokenizer spells them: rare characters by their bytes, and with no space at the start of a text."""
    words = ["<unk>", "<s>", "</s>", "▁a", *(f"<0x{each:02X}>" for each in "é🍣".encode())]
    words = list(dict.fromkeys([*words, *(f"<0x{each:02X}>" for each in range(256))]))
    steps = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    model = {"type": "BPE", "vocab": {word: n for n, word in enumerate(words)}, "merges": [], "byte_fallback": True}
    write_tokenizer(
        "bytes.json", words, words[:3], "<unk>", "$A", model=model, decoder={"type": "Sequence", "decoders": steps}
    )
    text_generator = TextGenerator(bd.load(writer()), TextSettings(Path("bytes.json").read_text(), 8))

    def pieces(answer, continued=()):
        return list(filter(None, text_generator.pieces(iter(answer), continued)))

    assert pieces([3, 4, 5, 6, 7, 8, 9, 3, 2]) == ["a", "é", "🍣", " a"]
    assert pieces([3, 6, 7], continued=[3]) == [" a"]
    assert pieces([4, 5, 6]) == ["é"]
    assert text_generator.text_of([4, 5, 6]) == "é"
    assert pieces([3], continued=[6, 7, 8, 9, 6, 7, 8, 9, 4, 5]) == [" a"]


@SLOW
def test_the_command_prints_only_the_text():
    arguments = ["generate", writer(), "w7 w9", "--max-new-tokens", "6"]
    done = subprocess.run([sys.executable, "-m", "benday", *arguments], capture_output=True, text=True, check=True)
    assert done.stdout == f" {greedy('m', '<s> w7 w9', 6)}\n"
    assert "stops at --max-new-tokens 6" in done.stderr
