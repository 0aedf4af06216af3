import bz2
import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrocrl.io.files import read, write_csv

NAMES = ["id", "env", "a", "b", "c"]
IDS = [f"s{i}" for i in range(9)]
LABELS = ["NA", "01", "été"] * 3
VALUES = np.round(np.random.default_rng(0).normal(size=(9, 3)) * [1, 4000, 0.1], 2)


def table(sep=",", number=str, names=NAMES, **options):
    buffer = io.StringIO()
    rows = [[name, label, *map(number, row)] for name, label, row in zip(IDS, LABELS, VALUES.tolist(), strict=True)]
    csv.writer(buffer, delimiter=sep, lineterminator="\n", **options).writerows([names, *rows])
    return buffer.getvalue()


def european(value, group="."):
    return f"{value:,}".translate({ord(","): group, ord("."): ","})


def with_line(number, text):
    lines = table().splitlines(keepends=True)
    return "".join([*lines[: number - 1], text, *lines[number - 1 :]])


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")

    def write_and_read(content, name="table.csv", **options):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read(folder / name, **options)

    return write_and_read


SPELLINGS = {
    "clean": table(),
    "semicolons": table(";"),
    "tabs": table("\t"),
    "bars": table("|"),
    "aligned": table(" ").replace(" ", "   "),
    "decimal commas": table(";", lambda value: european(value, "")),
    "quoted decimal commas": table(",", lambda value: european(value, "")),
    "thousands points": table(";", european),
    "thousands spaces": table(";", lambda value: european(value, "\u202f")),
    "thousands commas": table(",", "{:,}".format),
    "swiss": table(";", lambda value: f"{value:,}".replace(",", "'")),
    "exponents": table(",", "{:E}".format),
    "typographic minus": table().replace("-", "\N{MINUS SIGN}"),
    "brackets": table(",", lambda value: f"({-value})" if value < 0 else value),
    "currency": table(",", "${}".format),
    "all quoted": table(quoting=csv.QUOTE_ALL),
    "spaces": table().replace(",", " , "),
    "spaces before quotes": table(quoting=csv.QUOTE_ALL).replace(",", ", "),
    "sep line": "sep=;\n" + table(";"),
    "byte-order mark": table().encode("utf-8-sig"),
    "UTF-16": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "cp1252": table().encode("cp1252"),
    "decomposed accents": table().replace("é", "e\u0301", 2),
    "old Mac": table().replace("\n", "\r"),
    "gzip": gzip.compress(table().encode()),
    "bzip2": bz2.compress(table().encode()),
    "title": "Plate 7, second try\n\n" + table(),
    "padded title": "Plate 7,,,,\nRate,100,,,\n,,,,\n" + table(),
    "comments": '# 5" disc\n# a,b\n' + with_line(4, "# paused\n"),
    "commented header": "# " + table(),
    "code fence": "```csv\n" + table() + "```\n",
    "units": with_line(2, ",,mm,kg,s\n"),
    "two-row header": "who,who,size,size,size\n" + table(),
    "empty rows": with_line(3, "\n ,,,,\n  \n") + ",,,,\n",
    "empty columns": "".join(f",{line},\n" for line in table().splitlines()),
    "separator after the data only": table().replace("\n", ",\n").replace("c,\n", "c\n"),
    "repeated header": with_line(5, ",".join(NAMES) + "\n"),
    "totals and footnote": table() + "Total,,1,2,3\nMax,,1,1,2\nSource: our lab\n",
    "capitals": table(names=["id", "ENV ", "a", "b", "c"]),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_clean_table(opened, spelling):
    data = opened(SPELLINGS[spelling], env="env")
    pd.testing.assert_frame_equal(
        data.X.reset_index(drop=True), pd.DataFrame(VALUES, columns=NAMES[2:]), check_exact=True
    )
    assert (list(data.X.index), list(data.env), list(data.rows)) == (IDS, LABELS, ["id", "env"])


@pytest.mark.parametrize(
    ("content", "names", "first"),
    [
        (",a,b\n0,1.5,2\n1,2.5,7\n", ["a", "b"], [1.5, 2]),
        ("Unnamed: 0,a,b\n7,1.5,2\n3,2.5,7\n", ["a", "b"], [1.5, 2]),
        ('"a" "b"\n"1" 1.5 2\n"2" 2.5 7\n', ["a", "b"], [1.5, 2]),
        ("a,b\nr1,1.5,2\nr2,2.5,7\n", ["a", "b"], [1.5, 2]),
        ("1.5,2\n2.5,7\n", ["x0", "x1"], [1.5, 2]),
        ("NA,2\n2.5,7\n1.5,3\n", ["x0", "x1"], [np.nan, 2]),
        ("s1,1.5,2\ns2,2.5,7\n", ["x1", "x2"], [1.5, 2]),
        ("0,1\n1.5,2\n2.5,7\n", ["0", "1"], [1.5, 2]),
        ("id,400,350\ns1,1.5,2\ns2,2.5,7\n", ["400", "350"], [1.5, 2]),
        ("400,410,420,430\n4,3,2,1\n1,3,2,4\n", ["400", "410", "420", "430"], [4, 3, 2, 1]),
        ("# a b\n1.5 2\n2.5 7\n", ["a", "b"], [1.5, 2]),
        ("a b\n1.5 2\n\x0c\n2.5 7\n", ["a", "b"], [1.5, 2]),
        ("a,b\n-,-\n1.5,2\n2.5,7\n", ["a", "b"], [1.5, 2]),
        ("My title\nheight\n1.5\n2.5\n", ["height"], [1.5]),
        ("id,a,b\ns1,NA,NA\ns2,2.5,7\ns3,1.5,3\n", ["a", "b"], [np.nan, np.nan]),
        ('note,a\n"two\n\nlines",1.5\nx,2.5\n', ["a"], [1.5]),
    ],
)
def test_headers_and_indexes(opened, content, names, first):
    data = opened(content)
    assert data.features == names
    np.testing.assert_array_equal(data.X.iloc[0], first)


@pytest.mark.parametrize("spelling", ["", "NA", "n/a", "NaN", "#N/A", "null", "None", "-", "?", ".", " Na "])
def test_missing_cells_become_nan(opened, spelling):
    np.testing.assert_array_equal(opened(f"a,b\n1.5,2\n{spelling},3\n4,5\n").X["a"], [1.5, np.nan, 4])


@pytest.mark.parametrize(
    ("content", "message", "options", "settled"),
    [
        ("a;b\n1.234;1\n5.678;2\n", "Line 2, column 'a'.*--decimal", {"decimal": ","}, [1234, 5678]),
        ('a,b\n"1,234",1\n"5,678",2\n', "Line 2, column 'a'.*--decimal", {"decimal": "."}, [1234, 5678]),
        ("a,b\n1,1\n\n#DIV/0!,2\n3,3\n", "Line 4, column 'a'.*--missing", {"missing": "#DIV/0!"}, [1, np.nan, 3]),
        ("a,b\n1,1\ninf,2\n", "Line 3, column 'a', is infinite", {"missing": "inf"}, [1, np.nan]),
        ("a\n1,5\n1,7\n", "Line 2 is one number.*or two.*--sep", {"sep": ";"}, [1.5, 1.7]),
        ("a,2,7\n4,5,6\n7,8,9\n", "Line 1 mixes words and numbers.*--header", {"header": 1}, [4, 7]),
    ],
)
def test_an_option_settles_what_is_unclear(opened, content, message, options, settled):
    with pytest.raises(ValueError, match=message):
        opened(content)
    np.testing.assert_array_equal(opened(content, **options).X["a"], settled)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_line(4, "s,01,1.2.3,4,5\n"), "Line 4, column 'a', has '1.2.3', which is not a number"),
        (with_line(2, "s,01,1,4O,5\n"), "Line 2, column 'b', has '4O'"),
        (with_line(4, "s,01,10²,4,5\n"), "Line 4, column 'a'"),
        (with_line(4, 's,01,"1,5",4,5\n'), "Line 4, column 'a'.*decimal mark"),
        (with_line(4, "s,01,5%,4,5\n"), "Line 4, column 'a'.*another unit"),
        (with_line(4, "s,01,4,5\n"), "Line 4 has 4 fields"),
        (table()[:-8], "Line 10 has 4 fields"),
        (with_line(4, "s,01,1,5,4,5\n"), "Line 4 has 6 fields"),
        (with_line(4, 's,01,1,4,"5\n'), "Line 4 opens a quote"),
        ('a,note\n1,"x\n2,y\n3,z"\n4,w\n', "Line 2 opens a quote"),
        (table(names=["id", "env", "a", "a", "c"]), "Columns 3, 4 share the name 'a'"),
        ("a,b\n1,4O\n2,3\n5,1\n", "Line 2, column 'b'"),
        ("a,b\n1.5,2,3\n2.5,7,1\n", "Line 2 has 3 fields"),
        ("a,b\n", "no rows of data"),
        ("\n", "empty"),
        ("a,b\nx,y\n", "No column holds measurements"),
        (gzip.compress(table().encode())[:-20], "damaged"),
        (b"PK\x03\x04\x81\x8dabc", "not a text file"),
    ],
)
def test_faults_are_placed(opened, content, message):
    with pytest.raises(ValueError, match=message):
        opened(content)


def test_what_lies_beyond_the_first_rows_is_read_as_carefully(opened):
    top = "a;b;kind\n" + "".join(f"{i * i % 17};{i * i % 13};x\n" for i in range(300))
    data = opened(top + "1.234;2,5;None\n")
    assert (*data.X.iloc[-1], data.rows["kind"].iloc[-1]) == (1234, 2.5, "None")
    with pytest.raises(ValueError, match="Line 302, column 'b'"):
        opened(top + "1;l2;x\n")


def test_skips_and_guesses_are_noted(opened):
    assert opened(table()).notes == []
    for spelling, note in [
        ("title", "line 1"),
        ("units", "line 2"),
        ("empty rows", "inside the table (3)"),
        ("cp1252", "--encoding"),
    ]:
        assert note in opened(SPELLINGS[spelling]).notes[0]
    assert opened("жар,b\n1,2\n".encode("cp1251"), encoding="cp1251").features == ["жар", "b"]


def test_a_last_row_called_max_is_kept(opened):
    assert list(opened("name,a\nAda,1.5\nBo,3\nMax,2\n").X.index) == ["Ada", "Bo", "Max"]


def test_a_total_without_a_label_is_skipped(opened):
    frame = pd.DataFrame(np.random.default_rng(0).random((20, 2)), columns=["a", "b"])
    data = opened(pd.concat([frame, frame.sum().to_frame().T]).to_csv(index=False))
    np.testing.assert_array_equal(data.X, frame)


def test_ids_and_times_are_no_features(opened):
    rng = np.random.default_rng(0)
    measured = {"reaction_time": rng.random(40), "ID1": rng.poisson(5, 40), "T": np.eye(40)[7], "no": rng.random(40)}
    others = {
        "SubjectID": rng.integers(1000, size=40),
        "date": 45000 + rng.integers(300, size=40),
        "time": rng.random(40).cumsum(),
        "k": np.tile(np.arange(20) / 10, 2),
        "shuffled": rng.permutation(40),
        "logged": 1.7e9 + rng.integers(10**6, size=40),
        "code": [f"{i:03}" for i in rng.integers(50, size=40)],
        "batch": rng.integers(3, size=40),
        "when": "2024-01-31",
    }
    content = pd.DataFrame({**others, **measured}).to_csv(index=False)
    data = opened(content)
    assert (data.features, list(data.left_out), list(data.rows)) == (list(measured), list(others), list(others))
    assert list(data.rows["code"]) == others["code"]
    assert opened(content, include=["k"], exclude=["T"]).features == ["k", "reaction_time", "ID1", "no"]


def test_named_columns(opened):
    data = opened(table(), features=["C", "a"], covariates="env", size_factors="b")
    assert (data.features, list(data.X), list(data.X["env"])) == (["C", "a"], ["C", "a", "env", "b"], LABELS)
    np.testing.assert_array_equal(data.X[["a", "b", "C"]], VALUES)
    assert list(opened("a,b\nTRUE,1\nfalse,2\n", features=["a"]).X["a"]) == [1, 0]
    assert opened("a,b\n-999,1\n3,2\n", missing="-999").X["a"].isna().tolist() == [True, False]
    with pytest.raises(ValueError, match="no column 'evn'.*Did you mean 'env'"):
        opened(table(), env="evn")
    with pytest.raises(ValueError, match="as a feature and by --env"):
        opened(table(), env="a", features=["a"])


def test_labels(opened):
    assert list(opened("env,a\n1,5\n01,6\n1.0,2\n", env="env").env) == ["1", "01", "1.0"]
    content = "env,a\nwild type,5\nWildType,6\nwild type,2\n"
    with pytest.raises(ValueError, match="Line 3, column 'env', has 'WildType'.*'wild type'"):
        opened(content, env="env")
    assert [len(set(opened(content, env="env", similar_labels=how).env)) for how in ("merge", "keep")] == [1, 2]
    with pytest.raises(ValueError, match="Line 3, column 'env', has no label"):
        opened("env,a\nx,5\n,6\ny,7\n", env="env")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_beyond_memory_is_refused(opened, monkeypatch, pack):
    monkeypatch.setattr("pyrocrl.io.stored.free_memory", lambda: 100_000)
    with pytest.raises(ValueError, match="GB are free. Save the numbers as npy"):
        opened(pack(b"1,2\n" * 10_000))


def test_written_text_is_no_formula(tmp_path):
    cells = ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\tx", "-1.5", "plain"]
    write_csv(pd.DataFrame({"=name": cells, "z": -1.5}), tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["'=name", "z"]
    assert rows == [[cell, "-1.5"] for cell in [*(f"'{cell}" for cell in cells[:6]), *cells[6:]]]


PIECES = [
    *',,,;;\t |\n\n\n\r""#.-%\0é',
    "1",
    "2.5",
    "1,234",
    "1e999",
    "a",
    "id",
    "NA",
    "Total",
    "sep=;",
    "True",
    "9" * 30,
]
GRIDS = st.lists(st.lists(st.sampled_from([*PIECES[-14:], "", "3", "4"]), min_size=3, max_size=3), max_size=8)


@settings(max_examples=120)
@given(
    st.binary(max_size=60)
    | st.lists(st.sampled_from(PIECES), max_size=40).map("".join)
    | GRIDS.map(lambda rows: "\n".join(map(";".join, rows))),
    st.sampled_from([{}, {}, {"env": "a"}, {"header": 2}, {"header": 0}, {"sep": " "}, {"decimal": ","}]),
)
def test_any_bytes_give_a_table_or_our_own_error(opened, content, options):
    try:
        data = opened(content, **options)
    except ValueError as error:
        cause = error.__cause__
    else:
        assert len(data.X) == len(data.rows) > 0
        assert not np.isinf(data.X.to_numpy(float)).any()
        return
    while cause.__traceback__.tb_next:
        cause.__traceback__ = cause.__traceback__.tb_next
    assert cause.__traceback__.tb_frame.f_globals["__name__"].startswith("pyrocrl.")
    assert str(cause).endswith((".", "?"))


@given(
    rows=st.lists(
        st.tuples(
            st.text("abé ,;|\"'\n=01", min_size=1, max_size=6).map(str.strip).filter(bool),
            *[st.floats(-1e7, 1e7) | st.just(np.nan)] * 2,
        ),
        max_size=6,
    ),
    sep=st.sampled_from(",;\t|"),
    number=st.sampled_from([repr, "{:,}".format, european, lambda value: european(value, "")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    title=st.sampled_from(["", "My results\n\n", "# exported, today\n"]),
)
def test_a_table_survives_every_dialect(opened, rows, sep, number, encoding, newline, quoting, title):
    rows, buffer = [("x", 0.5, -1234.25), *rows, ("y", 7.75, 0.25)], io.StringIO()
    writer = csv.writer(buffer, delimiter=sep, lineterminator=newline, quoting=quoting)
    writer.writerows([["env", "a", "b"], *([label, number(a), number(b)] for label, a, b in rows)])
    data = opened((title + buffer.getvalue()).encode(encoding), env="env", features=["a", "b"], similar_labels="keep")
    assert list(data.env) == [row[0] for row in rows]
    np.testing.assert_array_equal(data.X, [row[1:] for row in rows])
