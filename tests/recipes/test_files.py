"""Job lists, tables and settings, as people save and type them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from snakemake_executor_plugin_gpuslots import recipes
from snakemake_executor_plugin_gpuslots.recipes import table
from snakemake_executor_plugin_gpuslots.recipes.config import Config

CLEAN = 'model,lr,fast\nresnet,0.1,true\n"a, b",007,false\n'


@pytest.fixture
def read(tmp_path):
    def read(text, recipe=recipes.experiments, **config):
        path = tmp_path / "file"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        key = "experiments" if recipe is recipes.experiments else "jobs"
        made = recipe({"command": "x", key: str(path), **config})
        return {
            name: str(made.command(type("Wildcards", (), {"name": name}))).split("\n", 1)[1]
            for name in made.names
        }

    return read


def test_a_clean_table(read):
    assert list(read(CLEAN).values()) == ["x --model resnet --lr 0.1 --fast", "x --model 'a, b' --lr 007"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\n\n,,\n  \n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("true", "TRUE").replace("false", "False"),
        "model;lr;fast\nresnet;0.1;true\na, b;007;false\n",
        "model\tlr\tfast\nresnet\t0.1\ttrue\na, b\t007\tfalse\n",
        '"model","lr","fast"\n"resnet","0.1","true"\n"a, b","007","false"\n',
        'model , lr , fast \n resnet , 0.1, true\n "a, b" ,007 , false \n',
        "My experiments\n\n" + CLEAN,
        "Sweep,,\n,,\n" + CLEAN,
        "# made by a script, today\n" + CLEAN,
        "sep=;\nmodel;lr;fast\nresnet;0.1;true\na, b;007;false\n",
        ',model,lr,fast\n0,resnet,0.1,true\n1,"a, b",007,false\n',
        "Unnamed: 0;model;lr;fast\r\n3;resnet;0.1;True\r\n7;a, b;007;False\r\n",
        'My runs\n"","model","lr","fast"\n"1","resnet",0.1,TRUE\n"2","a, b",007,FALSE\n',
        "Sweep 3, second try\nmodel;lr;fast\nresnet;0.1;true\na, b;007;false\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_same_jobs(read, text):
    assert read(text) == read(CLEAN)


def test_columns_names_those_of_a_file_with_no_header(read):
    body = CLEAN.partition("\n")[2]
    assert (
        read(body, columns="model,lr,fast")
        == read("Title\n" + body, columns=["model", "lr", "fast"])
        == read(CLEAN)
    )


@pytest.mark.parametrize("cells", [["a; b"], ["a;b"], ["a b", "c|d"], ["1", "2"]])
def test_a_single_column_is_not_split(read, cells):
    assert table.read("f", "\n".join(["prompt", *cells]), [], Config({})) == (
        ["prompt"],
        [(i + 2, [c]) for i, c in enumerate(cells)],
    )


@given(
    st.lists(
        st.lists(st.text('ab ,;\t"\n{}$é#|'), min_size=3, max_size=3).filter(lambda r: "".join(r).strip()),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
def test_quoted_cells_come_back_unchanged(rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL).writerows([["a", "b", "c"], *rows])
    assert [row.cells for row in table.read("f", text.getvalue(), [], Config({}))[1]] == rows


@pytest.mark.parametrize(
    ("text", "config", "expected"),
    [
        ("a,b\n1,2\n3\n", {}, "line 3: 1 cell for 2 columns"),
        ("a,b\n1,2,3\n", {}, "line 2: 3 cells for 2 columns"),
        ("a,b\n1,2\n\n1,2\n", {}, "line 4 repeats line 2"),
        ("a,a\n1,2\n", {}, "line 1: the column 'a' is there twice"),
        ("1,2\n3,4\n", {}, "line 1: '1' cannot name an option"),
        ("learning rate,b\nx,y\nz,w\n", {}, "line 1: 'learning rate' cannot"),
        ("Sweep 3, second try\n" + CLEAN, {}, "line 1: 'Sweep 3' cannot"),
        ('a,b\n1,"2\n3,4\n', {}, "line 2: unexpected end of data"),
        ("a;b\n0,001;2\n", {}, "line 2: '0,001' may be a number with a decimal comma"),
        ("Sweep,\n1,2\n", {"columns": "a,b"}, "line 1: its one filled cell may be a title"),
        ("a,b\n", {}, "no rows"),
        ("setups/a.yaml\nsetups/b.yaml\n", {}, "looks like a plain list.*fill=true"),
        ("resnet18\nresnet50\n", {}, "looks like a plain list"),
        ("a,b\n1,2\n", {"fill": True}, "finds nothing to replace"),
        ("a,b\n1,2\n", {"fill": True, "command": "x {A}"}, "Spell them alike"),
        ("a,b\n$(x),2\n", {"fill": True, "command": "sh -c 'x {a}'"}, "would be run as code"),
        ("", {}, "no rows"),
        ("a,b\n1,é\n".encode("latin-1"), {}, "line 2: this is not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        ("a,b\n1,\0\n", {}, "NUL"),
        ("a,b\n1,2\n", {"flags": "c"}, "flags= names 'c'"),
        ("a,b\n1,2\n", {"flags": "B"}, "line 2: b is a flag"),
        ("a,b\n1,2\n", {"colums": "a"}, "Did you mean 'columns'"),
        ("a,b\n1,2\n", {"command": {"a": "b"}}, "--configfile"),
        ("a,b\n1,2\n", {"command": "python 'x"}, "Check its quotes"),
        ("a,b\n1,2\n", {"command": None}, "'command' is missing"),
        ("a,b\n1,2\n", {"gpus": -1}, "'gpus' is -1"),
        pytest.param("a,b\n" + "1,2\n" * 100_001, {}, "limit of 100,000", id="rows"),
        pytest.param(" " * (16 * 2**20 + 1), {}, "limit of 16 MiB", id="bytes"),
    ],
)
def test_a_bad_table_is_refused_with_its_line_and_cause(read, text, config, expected):
    with pytest.raises(SystemExit, match=expected):
        read(text, **config)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a": [], "a": []}', "twice"),
        *[(json.dumps({name: []}), "inside outdir") for name in ("../a", "/etc/a", "a/../../b", "", "a//b")],
        *[(json.dumps({name: []}), "file name") for name in ("a\nb", "a" * 300)],
        ('{"a": "--x 1"}', "must be a list"),
        ('{"a": {}}', "must be a list"),
        ('{"a": [true]}', "must be a list"),
        ('{"a": ["\\ud800"]}', "broken character"),
        ('{\n"a": [],\n}', "line 3: not JSON"),
        ("[]", "no object of jobs"),
        pytest.param("[" * 100_000, "no object of jobs", id="deep"),
    ],
)
def test_a_bad_job_list_is_refused(read, text, expected):
    with pytest.raises(SystemExit, match=expected):
        read(text, recipes.job_list)


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("model,lr\n,1/s\na,0.1\nb,1e-3", [2]),
        ("model,hours\n-,h\na,1\nb,2\nTOTAL,3", [2, 5]),
        ("model,hours\n,h\na,1\nb,2\nall,three", [2, 5]),
        ("model,pool,size\na,sum,1\nb,mean,\nc,max,2", []),
        ("size\n1\nsmall\nlarge\n2", []),
    ],
)
def test_rows_that_look_like_units_or_a_total_are_found(text, lines):
    assert [line for line, _ in table.odd_rows(table.read("file", text, [], Config({}))[1])] == lines


def test_a_single_column_beside_row_numbers(read):
    assert read(",lr\n0,0.1\n1,0.2\n") == read("lr\n0.1\n0.2\n")


def test_fill_puts_cells_into_the_command_as_text(read):
    command = "x lr={lr} fast={fast} ${model} '{\"a\": 1}'"
    assert list(read(CLEAN, command=command, fill=True).values()) == [
        """x lr=0.1 fast=true '${model}' '{"a": 1}' --model resnet""",
        """x lr=007 fast=false '${model}' '{"a": 1}' --model 'a, b'""",
    ]
    listed = read("\ufeffa, b.yaml\r\n\r\n{} $(c)\r\n", command="x --in={}", fill=True)
    assert list(listed.values()) == ["x '--in=a, b.yaml'", "x '--in={} $(c)'"]
