"""Files as people save them give the clean file's cases, or a message that names the cause."""

import csv
import inspect
import io
import json
import re
import sys
import tracemalloc
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evalfleet import InputError
from evalfleet_core.base.checks import MAX_CASE_BYTES
from evalfleet_core.model.cases import case_body
from evalfleet_orchestrator.cases import read_file

CLEAN = "id,input,expected\n007,é,no\nb,12:30,\n"


def read(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return {id_: case_body(body) for id_, body in read_file(path, **options)}


def case(input, expected=None, tags=(), **metadata):
    return {"input": input, "expected": expected, "metadata": metadata, "tags": list(tags)}


def workbook(path, change=None, **sheets):
    import openpyxl

    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if change:
        change(sheet)
    book.save(path)
    return path


def one_cell(path, value, number_format):
    def change(sheet):
        sheet["B2"].number_format = number_format or sheet["B2"].number_format

    return read(workbook(path, change, s=[["id", "input"], ["a", value]]))["a"]["input"]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", CLEAN),
        ("csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("csv", CLEAN.replace("\n", "\r")),
        ("csv", CLEAN.replace(",", ";")),
        ("csv", "sep=:\n" + 'id:input:expected\n007:é:no\nb:"12:30":'),
        ("csv", CLEAN.replace(",", ", ")),
        ("csv", CLEAN.replace("\n", ",\n")),
        ("csv", 'Prompt,,\n"Refund" cases, March\n,,\n' + CLEAN.replace("no\n", "no\n\n,,\n")),
        ("csv", "Case ID, Question ,Expected-Output\n007,é,no\nCase ID, Question ,Expected-Output\nb,12:30,"),
        ("tsv", CLEAN.replace(",", "\t")),
        ("yaml", "- {id: 007, input: é, expected: no}\n- id: b\n  input: 12:30"),
        ("yml", "\ufeffid: 007\r\nprompt: é\r\nideal: no\r\n---\r\nid: b\r\nprompt: 12:30\r\n---"),
        (
            "yaml",
            "base: &b {input: é, id: x}\ncases:\n- {id: 007, <<: *b, target: no}\n- {id: b, input: 12:30}",
        ),
        (
            "json",
            '{"v":1.25,"cases":[{"name":"007","inputs":"é","answer":"no"},{"name":"b","inputs":"12:30"}]}',
        ),
        ("jsonl", '[{"id":"007","input":"é","expected":"no"},\n{"id":"b","input":"12:30"}]'),
    ],
)
def test_ways_to_save_a_file_give_the_same_cases(tmp_path, suffix, text):
    assert read(tmp_path / f"a.{suffix}", text) == {"007": case("é", "no"), "b": case("12:30")}


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_must_be_named(tmp_path, encoding):
    path = tmp_path / "a.csv"
    assert read(path, CLEAN.encode(encoding), encoding=encoding)["007"] == case("é", "no")
    with pytest.raises(InputError, match=r"a\.csv, line \d: the text is not UTF-8.*encoding="):
        read(path)
    with pytest.raises(InputError, match="names no text encoding"):
        read(path, encoding="ansi-ish")


def test_our_own_names_beat_aliases_and_fields_beat_both(tmp_path):
    path = tmp_path / "a.csv"
    text = "id,name,Input,prompt,answer,target\na,n,i,p,x,t"
    assert read(path, text, fields={"expected": "Target"}) == {
        "a": case("i", "t", name="n", prompt="p", answer="x")
    }
    cases = read(path, "name,input\nAl,1\nAl,2", fields={"id": None})
    assert list(cases.values()) == [case("1", name="Al"), case("2", name="Al")]


def test_cells_that_hold_more_than_text(tmp_path):
    text = (
        ",id,input,expected (JSON),tags,metadata\n"
        '0,a,[1],"{""tools"": [""refund""]}","x, y","{""n"": 1}"\n'
        '1,b,"t\r\nquestion|answer|1|2|3|4|5\n",TRUE,"[""x, y""]",\n'
    )
    assert read(tmp_path / "a.csv", text) == {
        "a": case("[1]", {"tools": ["refund"]}, ["x", "y"], n=1, **{"column 1": "0"}),
        "b": case("t\nquestion|answer|1|2|3|4|5\n", True, ["x, y"], **{"column 1": "1"}),
    }


def test_yaml_has_the_types_of_json_and_no_others(tmp_path):
    text = "id: a\ninput: [007, no, 2024-01-05, 0x1F, 1_000, 12e45, '1', !!str 2, {3: 9007199254740993}, 1.5, true, ~]"
    texts = ["007", "no", "2024-01-05", "0x1F", "1_000", "12e45", "1", "2"]
    assert read(tmp_path / "a.yaml", text)["a"]["input"] == [*texts, {"3": 9007199254740993}, 1.5, True, None]


LAUGHS = "- a0: &a0 [ha]\n" + "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("csv", "question,prompt\na,b", "line 2: both 'question' and 'prompt' .*fields="),
        ("csv", "text,kind\na,question\nb,c", "line 1: .*no column 'input', only .'text', 'kind'"),
        ("csv", "input,x,x\na,b,c", "line 1: two columns are named 'x'"),
        ("csv", "input,expected\na,b\nHello, world,c", "line 3: .* has 3 cells, but the header names 2"),
        ("csv", "input,expected\na,b\nHello, world,", "line 3: .* has 3 cells, but the first case has 2"),
        ("csv", "input,expected\na\nb,c", "line 2: .* has 1 cell,"),
        ("csv", 'input,expected\na,"b\nc,d\n', "line 2: .*quote is never closed"),
        ("csv", 'input,expected\na,"b\nc,"d"\n', "line 2: .*text after its end, on line 3"),
        ("csv", "id,input\na,b\nTotal,", "line 3: the cell under 'input' is empty"),
        ("csv", "input,metadata\na,{k: 1}", "line 2: .*under 'metadata': not valid JSON"),
        ("csv", "id,input\n1,a\n1 ,b", "line 3: the id '1' repeats that of line 2"),
        ("csv", b"input\n" + b"a" * 20_000 + b"\n\xe9", "line 3: the text is not UTF-8"),
        ("csv", "input\n", "no cases"),
        ("jsonl", '{"input":{"a":1,"a":2}}', "line 1: the key 'a' occurs twice"),
        ("jsonl", '{"input":1,"expected":1,"answer":2}\n{"input":2,"answer":2}', "line 2: 'answer' would be"),
        ("jsonl", '// note\n{"input":1}', "line 1: .*JSON has no comments"),
        ("json", '[{"input":1},\n]', "line 2: .*Remove the comma"),
        ("json", '{"cases":[{"input":1}]}\n{"input":2}', "line 2: .*after the object"),
        ("json", '{"input":' + "[" * 101 + "]" * 101 + "}", "line 1: .*more than 100 deep"),
        ("yaml", "- input: a\n  input: b", "line 2: the key 'input' occurs twice"),
        ("yaml", "- input: a\n- input: b: c", "line 2: not valid YAML"),
        ("yaml", "- input: a\n- input: \x1b", "line 2: YAML allows"),
        ("yaml", "- input:\xa0a", "line 1: a no-break space"),
        ("yaml", "- input: {{name}}", "line 1: a key is not text"),
        ("yaml", "- input: !!python/name:os.system", "line 1: the tag"),
        ("yaml", "- input: &a [*a]", "line 1: .a refers to no finished anchor"),
        ("yaml", "- " * 2000 + "a", "line 1: .*nested too deeply"),
        ("yaml", LAUGHS, "line 1: with its aliases written out, the case is larger"),
        ("xlsx", CLEAN, "not a readable workbook"),
        ("parquet", CLEAN, "not readable as Parquet"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_an_unclear_file_is_refused(tmp_path, suffix, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path / f"a.{suffix}", content)
    assert f"a.{suffix}" in str(caught.value)


@pytest.mark.parametrize(
    ("suffix", "start"), [("jsonl", '{"input":"'), ("json", '[{"input":"'), ("csv", 'input\n"')]
)
def test_a_huge_case_is_refused_without_being_read(tmp_path, suffix, start):
    path = tmp_path / f"a.{suffix}"
    with path.open("w") as file:
        file.write(start + "x" * (MAX_CASE_BYTES + 200_000))
        file.truncate(2_000_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"line \d: the case is larger than the limit of 16 MB"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
    finally:
        tracemalloc.stop()
        path.unlink()


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        ("007", None, "007"),
        (7, "000", "007"),
        (100, None, "100"),
        (0.1 + 0.2, None, "0.3"),
        (-19.9, "0.00", "-19.90"),
        (3.14159, "0.00", "3.14159"),
        (0.07, "0%", "7%"),
        (1234.5, '"$"#,##0.00', "1234.5"),
        (123456789012345, "0.00E+00", "123456789012345"),
        (False, None, "FALSE"),
        (time(12, 30), "h:mm", "12:30"),
        (timedelta(hours=36), "[h]:mm:ss", "36:00:00"),
        (date(2024, 3, 5), "mm-dd-yy", "2024-03-05"),
        (datetime(2024, 3, 5, 9, 5), "m/d/yy h:mm", "2024-03-05 09:05"),
        ("a_x000D_\nb", None, "a\nb"),
    ],
)
def test_a_spreadsheet_cell_becomes_text(tmp_path, value, number_format, text):
    assert one_cell(tmp_path / "a.xlsx", value, number_format) == text


@pytest.mark.parametrize(
    ("value", "number_format", "message"),
    [
        ("=1+1", None, "never calculated"),
        ("#N/A", None, "shows the error #N/A"),
        (9007199254740993, None, "only 15 digits"),
        (12345678, "000-00-0000", "in the format"),
        (0.5, "# ?/?", "in the format"),
        (date(2024, 1, 2), "d-mmm", "only a part"),
    ],
)
def test_a_cell_whose_text_is_unknown_is_refused(tmp_path, value, number_format, message):
    with pytest.raises(InputError, match=f"a.xlsx, row 2: cell B2 of 's' .*{message}"):
        one_cell(tmp_path / "a.xlsx", value, number_format)


@pytest.mark.parametrize("is_calculated", [True, False])
def test_a_formulas_0_counts_only_if_a_spreadsheet_calculated_it(tmp_path, is_calculated):
    made, path = (
        workbook(tmp_path / "made.xlsx", s=[["id", "input"], ["a", 0], ["b", "=2-2"]]),
        tmp_path / "a.xlsx",
    )
    with zipfile.ZipFile(made) as source, zipfile.ZipFile(path, "w") as saved:
        for name in source.namelist():
            text = re.sub(rb"</f><v\s*(/>|></v>)", b"</f><v>0</v>", source.read(name))
            saved.writestr(name, text.replace(b'fullCalcOnLoad="1"', b"") if is_calculated else text)
    if is_calculated:
        assert read(path) == {"a": case("0"), "b": case("0")}
    else:
        with pytest.raises(InputError, match=r"row 3: .* never calculated"):
            read(path)


def test_sheets_and_merged_cells(tmp_path):
    path = tmp_path / "a.xlsx"
    rows = [["Title"], [], [None, "id", "input", "expected"], [None, 1, "x", "y"], [None, 2, "z"]]
    cases = {"1": case("x", "y"), "2": case("z")}
    assert read(workbook(path, lambda s: s.merge_cells("A1:D1"), notes=[["Read me"]], march=rows)) == cases
    assert read(workbook(path, old=rows[:4], Cases=rows)) == cases
    with pytest.raises(InputError, match=re.escape("['march', 'april'] all hold cases")):
        read(workbook(path, march=rows, april=rows))
    with pytest.raises(InputError, match="row 4: the cells D4:D5 are merged"):
        read(workbook(path, lambda s: s.merge_cells("D4:D5"), march=rows))


def test_openpyxls_private_parser_is_as_the_reader_expects(tmp_path):
    """The reader would report a shift in these as a damaged workbook. If this fails, see `xlsx_files._Parser`."""
    import openpyxl
    from openpyxl.worksheet._reader import WorkSheetParser

    from evalfleet_orchestrator.cases.xlsx_files import _Parser

    given = ["src", "shared_strings", "data_only", "epoch", "date_formats", "timedelta_formats"]
    assert list(inspect.signature(WorkSheetParser).parameters)[:6] == given
    assert {"parse_cell", "parse_extensions"} <= vars(WorkSheetParser).keys()

    def change(sheet):
        sheet.merge_cells("A2:B2")
        sheet.row_dimensions[1].height = 30

    path = workbook(tmp_path / "a.xlsx", change, s=[["text", "=1+1", date(2024, 3, 5), timedelta(hours=36)]])
    with path.open("rb") as file:
        parser = _Parser(openpyxl.load_workbook(file, read_only=True)["s"])
        number, cells = next(rows := parser.parse())
        assert (number, list(parser.row_dimensions)) == (1, ["1"])
        assert [(cell["data_type"], cell["value"]) for cell in cells] == [
            ("s", "text"),
            ("f", "="),
            ("d", datetime(2024, 3, 5)),
            ("d", timedelta(hours=36)),
        ]
        assert cells[0].keys() == {"row", "column", "value", "data_type", "style_id"}
        list(rows)
    assert [merged.ref for merged in parser.merged_cells.mergeCell] == ["A2:B2"]


def test_a_workbook_that_unpacks_hugely_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr("xl/sharedStrings.xml", " ")
        # The size that the archive's index declares is what counts, since zipfile unpacks no more than that.
        archive.getinfo("xl/sharedStrings.xml").file_size = 250_000_001
    with pytest.raises(InputError, match="limit of 250 MB"):
        read(tmp_path / "a.xlsx")


def test_parquet_keeps_its_types_and_needs_pyarrow(tmp_path, monkeypatch):
    import pyarrow.parquet

    path = tmp_path / "a.parquet"
    row = {
        "id": 9007199254740993,
        "question": {"on": [date(2024, 3, 5)]},
        "answer": Decimal("1.50"),
        "tags": ["t"],
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    assert read(path) == {"9007199254740993": case({"on": ["2024-03-05"]}, "1.50", ["t"])}
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match="pip install pyarrow"):
        read(path)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("peer-formats/inspect/biology_qa.jsonl", 20),
        ("peer-formats/inspect/samples.csv", 1),
        ("peer-formats/inspect/samples-mcq.csv", 1),
        ("peer-formats/inspect/samples-md.csv", 1),
        ("peer-formats/inspect/samples.json", 1),
        ("peer-formats/pydantic-evals/time_range_v1.yaml", 10),
        ("peer-formats/pydantic-evals/time_range_v2.yaml", 10),
        ("gsm8k/example_model_solutions.jsonl", 1319),
        ("bfcl/BFCL_v4_irrelevance.json", 240),
        ("bfcl/BFCL_v4_parallel.json", 200),
        ("bfcl/BFCL_v4_simple_python.json", 400),
    ],
)
def test_other_tools_files_load_with_no_mapping(shared, name, count):
    cases = read(shared / "data" / name).values()
    assert len(cases) == count
    assert all(c["input"] and (c["expected"] or not name.startswith("peer")) for c in cases)


seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)
cells = st.text("ab07 ,;|\t\n\"'#:é😀[{", min_size=1).filter(str.strip) | st.sampled_from(
    ["no", "question", "1e5"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | cells,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(cells, inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(
    pairs=st.lists(st.tuples(cells, cells), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n"]),
    above=st.sampled_from(["", "\ufeff", "A title\n\n"]),
)
def test_any_table_reads_back(tmp_path_factory, pairs, delimiter, ending, above):
    import pyarrow.parquet

    folder = tmp_path_factory.mktemp("table")
    rows = [["id", "input", "expected"], *([str(n), *pair] for n, pair in enumerate(pairs))]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(rows)
    columns = {name: list(column) for name, *column in zip(*rows, strict=True)}
    pyarrow.parquet.write_table(pyarrow.table(columns), folder / "a.parquet", row_group_size=2)
    cases = {str(n): case(*pair) for n, pair in enumerate(pairs)}
    assert read(folder / "a.csv", above + text.getvalue()) == cases
    assert read(workbook(folder / "a.xlsx", s=rows)) == cases
    assert read(folder / "a.parquet") == cases


@seeded
@given(inputs=st.lists(values.filter(lambda value: value not in (None, [], {})), min_size=1, max_size=3))
def test_any_value_reads_back_with_the_same_id(tmp_path_factory, inputs):
    from ruamel.yaml import YAML

    folder = tmp_path_factory.mktemp("values")
    rows = [{"input": value} for value in inputs]
    cases = read(folder / "a.jsonl", "\n".join(map(json.dumps, rows)))
    assert list(cases.values()) == [case(value) for value in inputs]
    assert read(folder / "a.json", json.dumps({"cases": rows}, indent=1)) == cases
    yaml = YAML()
    yaml.width = 10_000
    yaml.dump(rows, folder / "a.yaml")
    assert read(folder / "a.yaml") == cases


PIECES = [
    "input",
    "cases",
    '"input"',
    "- ",
    ": ",
    "&a ",
    "*a",
    "<<",
    "%YAML 1.",
    "\\U9",
    *'\n\r\t\0 ,;"[]{}!?|1é',
]


@settings(seeded, max_examples=150)
@given(st.sampled_from(["csv", "json", "jsonl", "yaml"]), st.lists(st.sampled_from(PIECES), max_size=14))
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, suffix, pieces):
    path = tmp_path_factory.getbasetemp() / f"any.{suffix}"
    try:
        assert read(path, "".join(pieces))
    except InputError as error:
        assert str(path) in str(error)
