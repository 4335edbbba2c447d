"""Tables of what the source registers: architectures, data formats, column names, output formats and versions."""

from importlib import import_module

from formatting import code, table

from benday.data.chat import conversations, layout, messages, verdicts
from benday.data.finding.splits import TEXT_SUFFIXES
from benday.data.labels.conll import CONLL_SUFFIXES
from benday.data.tables.decoding import COMPRESSIONS
from benday.data.tables.formats import formats_by_suffix
from benday.models.exporting import all_formats
from benday.models.pretrained.registry import all_architectures
from benday.tasks.kinds import seq2seq, tag
from benday.tasks.reading import audio, captions, preferences, questions, reader, text_groups, texts

TASKS_OF_HEAD = {
    "sequence-classification": ["classify", "regress", "multi-label"],
    "image-classification": ["classify", "regress", "multi-label"],
    "audio-classification": ["classify", "regress", "multi-label"],
    "token-classification": ["tag"],
    "question-answering": ["qa"],
    "masked-lm": ["masked-lm"],
    "causal-lm": ["lm", "chat"],
    "seq2seq-lm": ["seq2seq"],
    "speech-seq2seq": ["transcribe"],
    "ctc": ["transcribe"],
    "image-text": ["embed"],
}
#: Each stored format: its module, and the names of the constants there that hold its name and its version.
STORED = [
    ("runtime.checkpoints.state_files", "FORMAT", "VERSION"),
    ("runtime.checkpoints.device_state", "FORMAT", "VERSION"),
    ("base.folders", "MANIFEST", "VERSION"),
    ("models.onnx.roles", "METADATA_KEY", "METADATA_VERSION"),
    ("tasks.config.task_config", "KEY", "VERSION"),
    ("models.onnx.lora", "KEY", "VERSION"),
    ("models.onnx.token_rows", "KEY", "VERSION"),
    ("models.generation_record", "KEY", "VERSION"),
    ("models.generation_record", "FILES_KEY", "FILES_VERSION"),
    ("formats.onnx.low_precision", "KEY", "VERSION"),
    ("formats.onnx.training_marks", "KEY", "VERSION"),
    ("importer.priorities", "KEY", "VERSION"),
]


def architectures():
    rows = []
    for model_type, architecture in sorted(all_architectures().items()):
        heads = set(architecture.classes(model_type).values())
        tasks = [task for head, names in TASKS_OF_HEAD.items() if head in heads for task in names]
        reads = "Images" if "image-classification" in heads else "Sound" if "audio-classification" in heads else "Text"
        reads = "Images and text" if "image-text" in heads else reads
        if reads == "Text" and ("encoder" in heads or "seq2seq-lm" not in heads):
            tasks.append("embed")
        has_gguf = vars(architecture).get("gguf") is not None
        rows.append([f"`{model_type}`", reads, code(tasks), "yes" if has_gguf else ""])
    return table(["`model_type`", "Reads", "Tasks", "GGUF"], rows)


def data_suffixes():
    by_format = {}
    for suffix, table_format in formats_by_suffix().items():
        by_format.setdefault(table_format.__name__, []).append(suffix)
    titles = {"Json": "JSON and JSON Lines", "SeparatedValues": "CSV and TSV", "Workbook": "Spreadsheets"}
    listed = dict(sorted((titles.get(name, name), suffixes) for name, suffixes in by_format.items()))
    listed |= {"CoNLL": CONLL_SUFFIXES, "Plain text": TEXT_SUFFIXES, "NumPy arrays": [".npz"]}
    listed["Any of those, compressed"] = COMPRESSIONS
    return table(["Format", "File names end in"], [[name, code(suffixes)] for name, suffixes in listed.items()])


def column_names():
    pairs = " or ".join(f"`{first}` with `{second}`" for first, second in texts.PAIRS.items())
    rows = [
        ["`classify`, `regress`, `multi-label`", f"`text`. A pair is {pairs}.", code(reader.LABELS)],
        ["`tag`", code(tag.WORD_COLUMNS), code(tag.TAG_COLUMNS)],
        [
            "`embed`",
            f"First: {code(text_groups.FIRSTS)}. Second: {code(text_groups.SECONDS)}. Perhaps `negative`, `negatives`, "
            "`neg`, or `negative_1` and so on.",
            f"Perhaps {code(text_groups.SCORE.names, ' or ')}",
        ],
        [
            "`embed` with CLIP or SigLIP",
            f"The column of images, whatever its name, and {code(captions.TEXTS, ' or ')}",
            "",
        ],
        ["`seq2seq`", code(seq2seq.SOURCES), code(seq2seq.TARGET_NAMES)],
        ["`qa`", f"First: {code(questions.QUESTIONS)}. Second: {code(questions.CONTEXTS)}.", code(questions.ANSWERS)],
        ["`transcribe`", "The column of sound files, whatever its name", code(audio.TRANSCRIPTS)],
        ["`chat`, whole conversations", code(layout.MESSAGES), ""],
        ["`chat`, prompts and answers", code(layout.PROMPTS), code(layout.ANSWERS)],
        ["`dpo`", "A prompt or a conversation, as for `chat`, or neither", code(preferences.SIDES, " and ")],
        ["`kto`", "A prompt and an answer, or a conversation, as for `chat`", "`label`"],
        ["`grpo`", "A prompt, as for `chat`. The reward function gets all other columns.", ""],
        ["`lm`, `masked-lm`", "`text`", ""],
    ]
    return table(["Task", "The input, or `--text`", "The label, or `--label`"], rows)


def chat_keys():
    rows = [
        ["A message's role", code(messages.ROLES)],
        ["A row's tools", code(conversations.TOOLS_KEYS)],
        ["An answer's reasoning", code(messages.REASONING_KEYS)],
        ["An answer is not learned if this is 0 or false", code(verdicts.LEARN_KEYS)],
        ["An answer is not learned if this is true", code(verdicts.SKIP_KEYS)],
    ]
    return table(["What", "Names"], rows)


def output_dtypes():
    rows = [[f"`{name}`", code(output_format.dtypes)] for name, output_format in all_formats().items()]
    return table(["`--format`", "`--dtype`, with the default first"], rows)


def stored_versions():
    rows = []
    for module_name, name, version in STORED:
        module = import_module(f"benday.{module_name}")
        rows.append([f"`{getattr(module, name)}`", str(getattr(module, version))])
    return table(["Format", "Version"], rows)
