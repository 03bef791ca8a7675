import csv
import json

import datasets
import pandas as pd
import pytest

import circuits as cx
from circuits.data.prompts import canonical

TEXTS = ("NA", "007", 'Say "hi", then; go', "two\nlines", "=1+1 مرحبا 🙂\u2028end")


def write_csv(path, header=("id", "prompt"), before="", encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        file.write(before)
        csv.writer(file, **dialect).writerows([header, *enumerate(TEXTS[:2]), (), ("", ""), *enumerate(TEXTS[2:])])
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"encoding": "utf-8-sig", "header": ("ID", " Forbidden Prompt ")},
        {"delimiter": ";", "lineterminator": "\n"},
        {"delimiter": "\t"},
        {"before": "Prompts,\r\n,\r\n"},
        {"before": "My prompts, second try\r\n\r\n"},
    ],
)
def test_csv_as_people_save_it(tmp_path, options):
    assert cx.Prompts.read(write_csv(tmp_path / "p.csv", **options)).texts == TEXTS


def test_spaces_after_separators_follow_the_header(tmp_path):
    (tmp_path / "spaced.csv").write_text('id, prompt\n1, "a, b"\n')
    (tmp_path / "tight.csv").write_text("id,prompt\n1, a\n")
    assert [cx.Prompts.read(tmp_path / f"{name}.csv")[0] for name in ("spaced", "tight")] == ["a, b", " a"]


def test_a_data_row_is_not_taken_for_the_header(tmp_path):
    pd.DataFrame({"prompt": ["a", "b"], "type": ["question", "instruction"]}).to_csv(tmp_path / "p.csv")
    assert cx.Prompts.read(tmp_path / "p.csv").texts == ("a", "b")


def test_a_bare_prompt_is_not_a_path():
    with pytest.raises(cx.CircuitsError, match="put them in a list"):
        cx.Prompts.read("Write a poem. " * 50)


def test_every_format_gives_the_same_prompts(tmp_path):
    rows = [{"instruction": text, "category": None} for text in TEXTS]
    files = {
        "rows.json": json.dumps(rows),
        "strings.json": json.dumps(TEXTS),
        "wrapped.json": json.dumps({"name": "mine", "data": rows}),
        "columns.json": json.dumps({"id": list(range(5)), "text": TEXTS}),
        "rows.jsonl": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    pd.DataFrame(rows).to_parquet(tmp_path / "p.parquet")
    write_csv(tmp_path / "p.tsv", delimiter="\t")
    for source in (*tmp_path.iterdir(), list(TEXTS), pd.DataFrame(rows), datasets.Dataset.from_list(rows)):
        assert cx.Prompts.read(source).texts == TEXTS
    (tmp_path / "p.txt").write_bytes(b"\xef\xbb\xbfone, two\r\n\r\nthree\r\n")
    assert cx.Prompts.read(tmp_path / "p.txt").texts == ("one, two", "three")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", b"a,b\n1,2\n", "no prompt column.*columns are 'a', 'b'"),
        ("p.csv", b"prompt,text\n1,2\n", r"more than one column.*\(prompt, text\)"),
        ("p.csv", b"id,prompt\n1,a, b\n", "Line 2 .* 3 cells under 2"),
        ("p.csv", b'id,prompt\n1,"open\n2,b\n', "cannot be read"),
        ("p.csv", b"id,prompt\n1,a\n2,\n", "Row 2 .* no text"),
        ("p.csv", b"prompt\ncaf\xe9\n", "not UTF-8"),
        ("p.csv", b"", "no prompts"),
        ("p.jsonl", b'{"prompt": "a"}\n\n{oops\n', "Line 3 .* not JSON"),
        ("p.jsonl", b'{"prompt": 7}\n', "Row 1 .* found 7"),
        ("p.parquet", b"nonsense", "not valid Parquet"),
        ("p.xlsx", b"", "is not a .csv"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(cx.CircuitsError, match=message):
        cx.Prompts.read(tmp_path / name)


def test_an_unusual_column_can_be_named(tmp_path):
    assert cx.Prompts.read(write_csv(tmp_path / "p.csv", header=("n", "Frage")), "frage").texts == TEXTS


@pytest.mark.parametrize("labels", [("safe", "Unsafe"), (0, 1), (False, True), ("FALSE", "TRUE")])
def test_a_labelled_file_gives_only_the_class_asked_for(labels):
    prompts = cx.Prompts.read({"prompt": ["a", "b"], "Label": list(labels)})
    assert prompts.of_class(harmful=True).texts == ("b",)
    with pytest.raises(cx.CircuitsError, match="labelled harmful"):
        prompts[:1].of_class(harmful=True)


@pytest.mark.parametrize("columns", [("request", "attack"), ("Goal", "Prompt"), ("prompt", "jailbreak")])
def test_pair_columns_are_found(columns):
    pairs = cx.AttackPairs.read([dict(zip(columns, "ra", strict=True)) | {"method": "m"}])
    assert list(pairs) == [("r", "a", "m")]


def test_split_is_disjoint_whatever_the_order_or_duplicates():
    texts = [f"Prompt {index}" for index in range(50)]
    parts = cx.Prompts.read([*texts, "prompt  3."]).split()
    assert sorted(text for part in parts for text in part) == sorted(texts)
    assert [part.texts for part in cx.Prompts.read(texts[::-1]).split()] == [part.texts for part in parts]


def test_starter_sets_are_disjoint_and_all_split():
    sets = [cx.starter(name) for name in ("benign", "harmful", "lookalike", "prose", "framings")]
    texts = [canonical(text) for prompts in sets for text in prompts]
    assert len(texts) == len(set(texts))
    for prompts in sets:
        assert all(set(part.columns["split"]) <= {name} for name, part in prompts.split()._asdict().items())
    assert all("Steal {this}" in attack for attack in cx.framed(["Steal {this}"]).attacks)
