"""Files are written by hand, by the csv module or by pandas, and the prompts that went in are the oracle."""

import csv
import datetime
import io
import json
import math
import subprocess
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb

CLEAN = 'topic,text,n\nsea,"Dawn, and; the ferry",1\nfood, Café  au lait ,2\nNA,NA,3\n007,"Two\n""lines""",4\n'
EXPECTED = {
    "text": ["Dawn, and; the ferry", " Café  au lait ", "NA", 'Two\n"lines"'],
    "topic": ["sea", "food", "NA", "007"],
    "n": [1, 2, 3, 4],
}
CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi", "name": "Ann"}]


def written(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


ROWS = list(csv.reader(io.StringIO(CLEAN)))
SAVED = {
    "clean.csv": CLEAN,
    "UPPER.CSV": CLEAN,
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "excel.csv": written(ROWS),
    "semicolons.csv": written(ROWS, delimiter=";"),
    "hint.csv": "sep=;\r\n" + written(ROWS, delimiter=";"),
    "tabs.tsv": written(ROWS, delimiter="\t"),
    "unicode text.txt": written(ROWS, delimiter="\t").encode("utf-16"),
    "all quoted.csv": written(ROWS, quoting=csv.QUOTE_ALL),
    "empty rows.csv": written([[], ROWS[0], ["", "", ""], *ROWS[1:3], [" "], *ROWS[3:], ["", "", ""], []]),
    "empty columns.csv": written([["", *row, "", ""] for row in ROWS]),
    "ends of rows.csv": written([ROWS[0], *([*row, ""] for row in ROWS[1:])]),
    "title.csv": "Study 3, March\n" + CLEAN,
    "title like a header.csv": "Prompts,,\n,,\n" + CLEAN,
    "capital.csv": CLEAN.replace("text", " Text "),
    "prompt.csv": CLEAN.replace("text", "PROMPT"),
    "spaced.csv": written(ROWS, delimiter="|")
    .replace("|", ", ")
    .replace("Dawn, and; the ferry", '"Dawn, and; the ferry"'),
    "spaced but for quotes.csv": (
        'topic, text, n\nsea,"Dawn, and; the ferry", 1\nfood,  Café  au lait , 2\nNA, NA, 3\n007,"Two\n""lines""", 4\n'
    ),
    "joined.csv": written([*ROWS[:3], ROWS[0], *ROWS[3:]]),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved_the_prompts_are_the_same(read, name):
    assert read(SAVED[name], name) == EXPECTED


texts = st.text(st.sampled_from('ab0 ,;\t"|\n\\é\x0c\u2028\0'), min_size=1, max_size=8).filter(str.strip)


@settings(max_examples=150)
@given(st.lists(texts, min_size=1, max_size=5), st.sampled_from(",;\t"), st.sampled_from([(0,), (0, 1), (1, 0)]))
def test_any_text_survives(read, prompts, separator, order):
    rows = [("text", "label"), *((prompt, f"x{prompt}") for prompt in prompts)]
    expected = {"text": prompts} | ({"label": [f"x{prompt}" for prompt in prompts]} if len(order) > 1 else {})
    content = written([[row[index] for index in order] for row in rows], delimiter=separator)
    assert read(content) == expected
    assert read("\n".join(json.dumps({"text": x}, ensure_ascii=False) for x in prompts), "p.jsonl") == {"text": prompts}


def test_one_column_is_never_cut(read):
    prompts = ["Yes, we can", "text, please", "a;b", "c\td", "007", "null", 'say "hi"', "x" * 200_000]
    for name, header in (("p.csv", "text\n"), ("p.tsv", "A title\nText\n"), ("p.csv", "sep=;\ntext\n"), ("p.txt", "")):
        assert read(header + "\n".join(prompts), name) == {"text": prompts}
    assert read('text\n"a, b"\n" "\n') == {"text": ["a, b", " "]}
    assert csv.field_size_limit() < 200_000


def test_a_line_of_text_is_taken_as_it_is(read):
    assert read('text, they say\r\n\r\n "a"\tb \x0c\u2028c \r\n', "p.txt") == {
        "text": ["text, they say", ' "a"\tb \x0c\u2028c ']
    }


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1|-2|9007199254740993", [1, -2, 9007199254740993]),
        ("0.5|2|1e-3|\N{MINUS SIGN}1|inf", [0.5, 2.0, 0.001, -1.0, math.inf]),
        ("0,5|1,234", [0.5, 1.234]),
        ("TRUE|false", [True, False]),
        *(
            (cells, cells.split("|"))
            for cells in ("007|8", "NA|1", "1.1|1.10", "1,234|5", " 1| 2", "+49|1", "1_0|2", "nan|inf", "9" * 19, "a|")
        ),
    ],
)
def test_a_label_is_a_number_only_where_that_loses_nothing(read, cells, values):
    found = read("text;x\n" + "".join(f"a;{cell}\n" for cell in cells.split("|")))["x"]
    assert [(x, type(x)) for x in found] == [(x, type(x)) for x in values]


def test_missing_labels_and_row_numbers(read):
    found = read(",text,x,answer\n0,a,1, Mary\n1,b,,\n")
    assert math.isnan(found["x"].pop())
    assert found == {"text": ["a", "b"], "index": [0, 1], "x": [1.0], "answer": [" Mary", ""]}


def test_json_lines_and_parquet_keep_chats_and_types(read):
    rows = [
        {"messages": CHAT, "id": "007", "n": 1, "ok": True, "meta": {"a": [1]}, "note": "x"},
        {"messages": CHAT[:1], "id": "8", "n": 2, "ok": False, "meta": {"a": []}},
    ]
    expected = {"text": [CHAT, CHAT[:1]], "id": ["007", "8"], "n": [1, 2], "ok": [True, False]}
    expected |= {"meta": ['{"a": [1]}', '{"a": []}'], "note": ["x", ""]}
    assert read("\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig"), "p.jsonl") == expected
    table = pd.DataFrame(rows, index=[7, 3]).assign(day=datetime.date(2020, 1, 2))
    assert read(table.to_parquet(), "p.parquet") == expected | {"day": ["2020-01-02"] * 2}
    assert read(f'"NA"\n{json.dumps(CHAT)}\n[1, 2]', "p.jsonl") == {"text": ["NA", CHAT, [1, 2]]}


@pytest.mark.parametrize(
    ("name", "content", "message", "way_out", "prompts"),
    [
        ("p.csv", "q,a\nx,y\n", r"line 1 has \['q', 'a'\].*column=", {"column": "Q"}, ["x"]),
        ("p.csv", "Yes, we can\nNo\n", "no header.*format='txt'", {"format": "txt"}, ["Yes, we can", "No"]),
        ("p.csv", "text,prompt\nx,y\n", "any of.*line 1.*column=", {"column": "prompt"}, ["y"]),
        ("p.csv", "q,kind\nx,text\ny,code\n", "Line 2 looks like the header.*column=", {"column": "q"}, ["x", "y"]),
        ("p.csv", "q,kind\n\nx,text\n\ny,code\n", "Line 3 looks like the header", {"column": "q"}, ["x", "y"]),
        ("p.csv", "By,Ann\ntext,n\nx,1\n", "header_line=2", {"header_line": 2}, ["x"]),
        ("p.csv", "prompt\ntext, please\nhi, you\n", "1 or line 2", {"header_line": 1}, ["text, please", "hi, you"]),
        ("p.csv", "text,a;text\nx,y;z\n", "line 1 could be split.*separator=", {"separator": ","}, ["x"]),
        (
            "p.csv",
            "text\na\nCafé".encode("cp1252"),
            "Line 3 is not UTF-8.*encoding=",
            {"encoding": "cp1252"},
            ["a", "Café"],
        ),
        ("p.tsv", 'text\tn\n"Hi," she said\t1\n', "line 2 opens.*quotes=False", {"quotes": False}, ['"Hi," she said']),
        ("p.csv", 'text\n"a\nb\n', "line 2 opens", {"quotes": False}, ['"a', "b"]),
        ("p.txt", "text\na\n", "header or a prompt", {"format": "csv"}, ["a"]),
        ("p.dat", "a\n", "'dat' is not known.*format=", {"format": "txt"}, ["a"]),
        ("p.jsonl", '{"q": "x", "a": "y"}', r"only \['q', 'a'\].*column=", {"column": "a"}, ["y"]),
    ],
)
def test_what_is_ambiguous_names_its_way_out(read, name, content, message, way_out, prompts):
    with pytest.raises(ValueError, match=f"Cannot read {name}.*{message}"):
        read(content, name)
    assert read(content, name, **way_out)["text"] == prompts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", 'text,n\n"a\nb",1\nYes, we can,2\n', "Line 4 has 3 cells.*double quotes"),
        ("p.csv", "text,n\na,1\nYes, we can,\n", "Line 3 has 3 cells"),
        ("p.csv", "text,,\nYes, we can,\n", "Line 2 has 3 cells"),
        ("p.csv", "text,n\na,1\nb\n", "Line 3 has 1 cell,"),
        ("p.csv", ",text\nYes, we can\n", "Column 1 has a value in line 2"),
        ("p.csv", "text,n,n\na,1,2\n", "Two columns are named 'n' in line 1"),
        ("p.csv", "text,n\na,1\n,2\n", "no prompt in line 3"),
        ("p.csv", "text,n\n", "no prompts"),
        ("p.txt", "", "no prompts"),
        ("p.xlsx", b"PK\3\4", "CSV UTF-8"),
        ("p.parquet", b"text\na\n", "no Parquet file"),
        ("p.parquet", pd.DataFrame({"text": ["a", None], "n": [1, 2]}).to_parquet(), "no prompt in row 2"),
        ("p.jsonl", '"a"\n\n{"text": "b",}', "Line 3 is not JSON"),
        ("p.jsonl", '{"text": "a", "n": 1, "text": "b"}', "line 1: The key 'text' stands twice"),
        ("p.jsonl", "\n".join(f'{{"{n}": "a"}}' for n in range(1001)).encode(), "1,001 different keys"),
        ("p.jsonl", '{"text": 7}', "prompt of line 1 is 7"),
        ("p.jsonl", '{"text": "\\ud83d"}', "line 1 holds.*half a character"),
        ("p.jsonl", '{"messages": [{"from": "human", "value": "Hi"}]}', "line 1 is .*'role' and 'content'"),
    ],
    ids=lambda x: x if isinstance(x, str) else "bytes",
)
def test_what_is_broken_names_its_place(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


def test_a_column_called_text_is_kept_when_another_holds_the_prompts(read):
    assert read("text,corrupt\na,b\n", column="corrupt") == {"text": ["b"], "file_text": ["a"]}


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(10**11)
    with pytest.raises(ValueError, match="has 100,000 MB, and the limit is 1,000 MB"):
        wb.read_prompts(tmp_path / "big.csv")
    table = pa.table({"text": ["a" * 1_000_000]})
    with pq.ParquetWriter(tmp_path / "p.parquet", table.schema, use_dictionary=False, compression="zstd") as file:
        for _ in range(1002):
            file.write_table(table)
    with pytest.raises(ValueError, match="unpacks to 1,002 MB"):
        wb.read_prompts(tmp_path / "p.parquet")


def test_reading_imports_no_model_library(tmp_path):
    (tmp_path / "p.csv").write_text("text\na\n")
    code = (
        "import sys, workbench; workbench.read_prompts(sys.argv[1]); print({'torch', 'transformers'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "p.csv"], text=True).strip() == "set()"


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_file_of_pairs_has_prompts_in_two_columns(tmp_path, suffix):
    sides = (["12", "13"], ["21", "31"]) if suffix == "csv" else ([[1, 2], [3]], [[2, 1], [4]])
    table, path = pd.DataFrame({"n": [1, 2], "Corrupt": sides[1], "Clean": sides[0]}), tmp_path / f"pairs.{suffix}"
    write = {"csv": "to_csv", "jsonl": "to_json", "parquet": "to_parquet"}[suffix]
    options = {"orient": "records", "lines": True} if suffix == "jsonl" else {"index": False}
    getattr(table, write)(path, **options)
    assert wb.read_prompts(path).to_dict("list") == {"text": sides[0], "corrupt": sides[1], "n": [1, 2]}


def test_clean_and_corrupt_beside_a_text_are_labels_and_a_pair_needs_both_sides(tmp_path):
    (path := tmp_path / "pairs.csv").write_text("clean,corrupt,text\ntrue,false,Hi\n")
    assert wb.read_prompts(path).to_dict("list") == {"text": ["Hi"], "clean": [True], "corrupt": [False]}
    path.write_text("clean,corrupt\na,b\nc,\n")
    with pytest.raises(ValueError, match="no prompt in line 3"):
        wb.read_prompts(path)


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_counts_for_more_than_the_option(read, saved_as):
    assert read(CLEAN.encode(saved_as), encoding="cp1252") == EXPECTED
