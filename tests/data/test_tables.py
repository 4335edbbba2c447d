"""A table as people save it gives the same cells as a clean one, or a message that names the line."""

import csv
import gzip
import io
import json
import lzma

import numpy as np
import pytest

import benday as bd
from benday.data.finding.source import DataSource
from benday.data.labels.classes import class_names
from benday.data.tables.cells import numbers
from benday.data.tables.decoding import TextFile
from benday.data.tables.formats import ReadOptions
from benday.data.tables.table import ColumnSpec
from benday.data.tables.writing import write_sheet

ROWS = [["A café, très “bon”; really", "good"], ['He said "no"\nand left', "bad"], ["naïve | dull", "bad"]]
WANTED = [ColumnSpec(("text",), "--text"), ColumnSpec(("label",), "--label")]


def saved(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue()


def read_table(path, wanted):
    return DataSource.of_path(path).table(ReadOptions(wanted, None, [], keeps_empty=False))


def read_text(path, encoding, notes):
    return TextFile(path, encoding, notes).read()


def cells_in(content, folder, name="data.csv", wanted=WANTED):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    table = read_table(folder / name, wanted)
    return [list(row) for row in zip(*(table.column(table.find(each)) for each in wanted), strict=True)]


LINES = "\n".join(json.dumps({"text": text, "label": label}, ensure_ascii=False) for text, label in ROWS)
SAME = {
    **{f"{name}.csv": saved().encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252")},
    **{f"separator {number}.csv": saved(delimiter=each) for number, each in enumerate(";\t|")},
    "old line ends.csv": saved(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "letter case and spaces.csv": saved(header=(" Text", "LABEL ")),
    "title.csv": "Reviews, 2026; draft\n\n" + saved(delimiter=";"),
    "excel hint.csv": "sep=;\n" + saved(delimiter=";"),
    "empty rows.csv": "\n,\n" + saved([ROWS[0], [], ["", ""], *ROWS[1:]]) + ",\n\n",
    "empty columns.csv": saved([["", *row, "", ""] for row in ROWS], ("", "text", "label", "", "")),
    "joined files.csv": saved(ROWS[:1]) + saved(ROWS[1:]),
    "joined marks.csv": f"\ufeff{saved(ROWS[:1])}\ufeff{saved(ROWS[1:])}",
    "objects.txt": LINES,
    "other order.tsv": saved([row[::-1] for row in ROWS], ("label", "text"), delimiter="\t"),
    "plain.jsonl": LINES,
    "windows.jsonl": (LINES.replace('}\n{"text', '}\r\n\r\n{"Text') + "\r\n").encode("utf-16"),
    "indented objects.json": "".join(json.dumps({"text": text, "label": label}, indent=2) for text, label in ROWS),
    "one list.json": json.dumps({"version": 2, "data": [{"text": text, "label": label} for text, label in ROWS]}),
    "by id.json": json.dumps({f"r{n}": {"text": text, "label": label} for n, (text, label) in enumerate(ROWS)}),
    "columns.json": json.dumps({"text": [row[0] for row in ROWS], "label": [row[1] for row in ROWS]}, indent=1),
    "packed.csv.gz": gzip.compress(saved().encode("cp1252")),
    "packed.JSONL.xz": lzma.compress(LINES.encode()),
    "array.json": json.dumps([{"text": text, "label": label} for text, label in ROWS], indent=2),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_cells(name, tmp_path):
    assert cells_in(SAME[name], tmp_path, name) == ROWS


@pytest.mark.parametrize("name", [name for name in SAME if "json" in name.lower() and "windows" not in name])
@pytest.mark.parametrize("block_size", [1, 7])
def test_json_is_the_same_wherever_its_blocks_end(name, block_size, tmp_path, monkeypatch):
    monkeypatch.setattr("benday.data.tables.decoding.BLOCK_SIZE", block_size)
    monkeypatch.setattr("benday.data.tables.decoding.MOST_SAMPLED_BLOCKS", 0)
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": "utf-8"})
    assert cells_in(SAME[name], tmp_path, name) == ROWS


def test_an_encoding_shows_late_in_a_file(tmp_path):
    rows = [["plain", "good"]] * 20_000 + ROWS
    assert cells_in(saved(rows).encode("cp1252"), tmp_path) == rows


def test_a_key_that_first_comes_late_is_empty_before(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": 1}\n' * 600 + '{"A": 2, "b": "x"}\n{"a": 3}')
    table = read_table(tmp_path / "a.jsonl", [])
    assert (list(table.columns[0])[-3:], list(table.columns[1])) == (["1", "2", "3"], [""] * 600 + ["x", ""])


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    rows = [['"Great', "good"], ["so so", "bad"], ['a 12"', "bad"]]
    assert cells_in("text\tlabel\n" + "".join(f"{a}\t{b}\n" for a, b in rows), tmp_path, "data.tsv") == rows


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("columns", [1, 2])
def test_a_quoted_cell_of_several_lines_stays_whole(separator, columns, tmp_path):
    rows = [row[:columns] for row in (["one\ntwo", "a"], ['say "no"', "b"], ["three\tfour\nfive\nsix", "c"])]
    content = saved(rows, ("text", "label")[:columns], delimiter=separator)
    assert cells_in(content, tmp_path, wanted=WANTED[:columns]) == rows


def test_one_column_keeps_its_commas(tmp_path):
    assert cells_in("text\nwell, fine\nplain\n", tmp_path, wanted=WANTED[:1]) == [["well, fine"], ["plain"]]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Größe passt nicht", "cp1252"), ("Очень хороший фильм", "cp1251"), ("정말 좋은 제품입니다", "cp949")],
)
def test_a_file_that_is_not_unicode_gets_a_note(text, encoding, tmp_path):
    (tmp_path / "a.txt").write_text(text, encoding)
    notes = []
    assert read_text(tmp_path / "a.txt", None, notes) == text
    assert len(notes) == 1
    assert all(each in notes[0] for each in ("not Unicode", text.split()[0], "`encoding`"))


def test_a_stray_byte_in_unicode_does_not_pass_in_silence(tmp_path):
    (tmp_path / "a.txt").write_bytes("très bon ".encode() + b"caf\xe9 au lait")
    read_text(tmp_path / "a.txt", None, notes := [])
    assert "not Unicode" in notes[0]


@pytest.mark.parametrize(("saved_as", "named"), [("cp1250", "cp1250"), ("utf-8-sig", None), ("utf-16", None)])
def test_unicode_or_a_named_encoding_needs_no_note(saved_as, named, tmp_path):
    (tmp_path / "a.txt").write_text("świetny żółw", saved_as)
    assert read_text(tmp_path / "a.txt", named, notes := []) == "świetny żółw"
    assert not notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nfine,good\nwell, fine,good\n", "Line 3 .* 3 cells"),
        ("a.csv", 'text,label\nfine,good\n"open,good\nmore,bad\n', "line 3 .* quote"),
        ("a.csv", "text,label\n\nfine,good\nno label\n", "line 4 .* 'label' is empty"),
        ("a.csv", "review,label\nfine,good\n", "no column 'text'.*'review'.*--text"),
        ("a.tsv", "Mark\tRemark\n1\tfine\n0\tslow, loud, dear\n1\tgood\n", r"header is \['Mark', 'Remark'\]"),
        ("a.csv", "A, b, c\nMark;Remark\n1;fine\n0;slow\n", r"header is \['Mark', 'Remark'\]"),
        ("a.csv", "Remark\nfine\nslow, loud, dear\n", r"header is \['Remark'\]"),
        pytest.param("a.jsonl", '{"text": ' + "[" * 300 + "]" * 300 + "}", "Line 1 .* nests", id="deep"),
        pytest.param("a.jsonl", "".join(f'{{"{n}": 1}}\n' for n in range(2000)), "different keys", id="sparse"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "label": 0\n{"text": "c"}\n', "Line 2 .* not JSON"),
        ("a.json", '[{"text": "a", "label": 1},\n{"text": "b", "label": 0}', "Line 2 .* end of the array"),
        ("a.json", '[{"text": "a", "label": 1}]\n[{"text": "b", "label": 0}]', "Line 2 .* follows the end"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "several lists"),
        ("a.json", '{"text": ["a", "b"], "label": [0]}', "differ in length"),
        ("a.csv.gz", gzip.compress(saved().encode(), mtime=0)[:-12], "that it is whole"),
        ("a.parquet", b"PAR1 and no more", "cannot be read as Parquet"),
        ("a.arrow", b"text,label\n", "cannot be read as Arrow"),
        ("a.xlsx", b"text,label\n", "cannot be read as a workbook"),
        ("a.csv", "Text,TEXT,label\na,b,c\n", "2 columns called 'text'"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", b"PK\3\4\0\0\0\xff\xfe\x81", "UTF-8"),
        ("a.jsonl", f"Reviews\n{LINES}", "Line 1 .* not JSON"),
        ("a.jsonl", f'{LINES}\n{{"text": "x", "label": null}}', "line 4 .* 'label' is empty"),
    ],
)
def test_a_bad_file_is_named_by_line(name, content, message, tmp_path):
    with pytest.raises(bd.InputError, match=message):
        cells_in(content, tmp_path, name)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.5", "-2e3", "1,234.5", "TRUE"], [1.5, -2000, 1234.5, 1]),
        (["1,5", "1.234", "1 234,25", "\u22123"], [1.5, 1234, 1234.25, -3]),
        (["1.234", "0.5"], [1.234, 0.5]),
        (["12.500", "7"], "line 2 .* decimal mark"),
        (["7", "1,234"], "line 3 .* decimal mark"),
        (["0.5", "0,5"], "line 3 .* decimal mark"),
        (["1", "nan"], "line 3 .* not a number"),
        (["1", "1e99"], "line 3 .* too large"),
    ],
)
def test_numbers(cells, expected, tmp_path):
    (tmp_path / "n.csv").write_text(saved([[each, 0] for each in cells], ("x", "label"), delimiter=";"))
    table = read_table(tmp_path / "n.csv", WANTED[1:])
    if isinstance(expected, str):
        with pytest.raises(bd.InputError, match=expected):
            numbers(table, [0])
    else:
        np.testing.assert_array_equal(numbers(table, [0])[:, 0], expected)


def test_spellings_of_one_label_are_one_class():
    assert class_names(["Good", "good", "good", "good.", "\uff47ood", "10", "2.0", "2", "BAD"]) == [
        "2",
        "10",
        "BAD",
        "good",
    ]


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
def test_no_cell_is_a_formula(suffix, tmp_path):
    risky = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", " =x", "\t=x"]
    write_sheet(tmp_path / f"out{suffix}", {"=name": [*risky, "-1", -2.5, "a\n=b"]})
    with (tmp_path / f"out{suffix}").open(newline="") as file:
        found = [row[0] for row in csv.reader(file, delimiter=",\t"[suffix == ".tsv"])]
    assert found == ["'=name", *(f"'{each}" for each in risky), "-1", "-2.5", "a\n=b"]
