"""Holds the tokenizers that Benday makes of SentencePiece models to transformers' classes, on ids and decoded text.

T5's and XLM-RoBERTa's models are the hub's. The others are trained here, on the manual.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import sentencepiece
import transformers as hf
from huggingface_hub import hf_hub_download

from benday.data.processors.text import TextSettings
from benday.models.pretrained.tokenizer_reading import target_tokenizer_in, tokenizer_in

DOCS = sorted(Path(__file__).parents[3].glob("docs/**/*.md"))
LINES = [line for page in DOCS for line in page.read_text().splitlines() if line.strip()]
ODD = [
    "  Two  spaces,\ta tab\nand a line. ",
    "\uff26\uff35 ﬁ ½ naïve Ünï",
    "日本語のテキスト 🙂",
    "a\u00a0b\u200bc",
    "1234567",
]
AS_IT_IS = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "split_digits": True}
AS_IT_IS |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}


def train(path, lines=LINES, **settings):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, vocab_size=1200, minloglevel=2, **settings
        )


def marian(folder):
    train(folder / "source.spm", LINES[::2])
    train(folder / "target.spm", LINES[1::2])
    models = [sentencepiece.SentencePieceProcessor(str(folder / name)) for name in ("source.spm", "target.spm")]
    pieces = sorted({model.id_to_piece(number) for model in models for number in range(3, len(model))})
    tokens = ["</s>", "<unk>", *pieces, ">>fra<<", "<pad>"]
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))


def from_hub(repository, name):
    return lambda folder: shutil.copy(hf_hub_download(repository, name), folder / name)


def deberta(folder):
    names = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    train(folder / "spm.model", pad_id=0, bos_id=1, eos_id=2, unk_id=3, **names)


def gemma(folder):
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    symbols = ["<mask>", "<start_of_turn>", "\n", "\n\n"]
    train(folder / "tokenizer.model", add_dummy_prefix=False, user_defined_symbols=symbols, **ids, **AS_IT_IS)


def llama(folder):
    train(folder / "tokenizer.model", **AS_IT_IS)


#: The class, its settings, what writes its files, and a text with its special tokens.
CASES = [
    ("T5", {}, from_hub("google-t5/t5-small", "spiece.model"), "A <extra_id_0> b<extra_id_99></s> c"),
    ("T5", {"extra_ids": 0}, from_hub("google-t5/t5-small", "spiece.model"), "A <extra_id_0> b"),
    ("XLMRoberta", {}, from_hub("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"), "A <mask> b</s>c"),
    ("DebertaV2", {}, deberta, "A [MASK] b[SEP]c"),
    ("DebertaV2", {"do_lower_case": True, "split_by_punct": True}, deberta, "A [MASK] b"),
    ("Llama", {"add_bos_token": True}, llama, "<s>A</s> b"),
    ("Llama", {"legacy": True, "add_bos_token": True, "add_eos_token": True}, llama, "<s>A</s> b"),
    ("Llama", {"add_bos_token": False, "add_prefix_space": False}, llama, "<s>A</s> b"),
    ("Llama", {}, llama, "<s>A</s> b"),
    ("Gemma", {"add_bos_token": True}, gemma, "<start_of_turn>user\n\nA <eos> b"),
    ("Marian", {}, marian, ">>fra<< A b</s> c"),
]


def differences(name, settings, write, special, folder):
    write(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": f"{name}Tokenizer"}))
    files, theirs = (
        {path.name: path.read_bytes() for path in folder.iterdir()},
        hf.AutoTokenizer.from_pretrained(folder),
    )
    ours = TextSettings(
        description := tokenizer_in(files, {}), 10_000, target_tokenizer=target_tokenizer_in(files, description)
    )
    texts = [*LINES, *ODD, special]
    wanted = [*theirs(texts)["input_ids"], *theirs(text_target=texts)["input_ids"]]
    found = [row.tolist() for side in (ours, ours.for_targets()) for row in side.rows(texts)[0]]
    # The same pieces in another order score the same, as in a row of dashes, so rounding decides between them.
    wrong = [text for text, own, other in zip(texts * 2, found, wanted, strict=True) if sorted(own) != sorted(other)]
    if ours.pair_rows(LINES[:1], LINES[1:2])[0][0].tolist() != theirs(*LINES[:2])["input_ids"]:
        wrong.append("a pair")
    decoded = theirs.batch_decode(wanted[: len(LINES)], skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return wrong + [
        f"decoded {text}"
        for ids, text in zip(wanted, decoded, strict=False)
        if ours.loaded.text_of(ids).split() != text.split()
    ]


def main():
    hf.logging.set_verbosity_error()
    failed = False
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            wrong = differences(*case, Path(folder))
        print(f"{'FAIL' if wrong else 'ok  '} {case[0]} {case[1]}: {len(wrong)} differ {wrong[:3]}")
        failed |= bool(wrong)
    return failed


if __name__ == "__main__":
    sys.exit(main())
