"""Files of samples, as editors and spreadsheets save them."""

import pytest

from fxcompress.cli.samples import DataError, read_samples

EXPECTED = [("Très bien, “oui”; non", "1"), ('He said "no"', "0")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'id,Text,label\n7,"Très bien, “oui”; non",1\n8,"He said ""no""",0\n'),
        ("a.CSV", '\r\nLabel; text;\r\n1; "Très bien, “oui”; non";\r\n;;\r\n0;"He said ""no""";\r\n'),
        ("a.tsv", 'text\tlabel\rTrès bien, “oui”; non\t1 \rHe said "no"\t0'),
    ],
)
def test_tables(tmp_path, name, text, encoding):
    (file := tmp_path / name).write_bytes(text.encode(encoding))
    for column in (None, "text"):
        assert [each[:2] for each in read_samples(file, column, "label")] == EXPECTED


@pytest.mark.parametrize(
    ("name", "data", "label", "message"),
    [
        ("a.csv", b"text,label\nfine,1\none, two,0\n", None, "line 3: 3 cells"),
        ("a.csv", b'text,label\n"open,1\nfine,0\n', None, "line 3: unexpected end"),
        ("a.csv", b"text,label\nfine words,1\n,0\n", None, "line 3: the column 'text' is empty"),
        ("a.csv", b"text,label\nfine,1\n", "labels", "Did you mean 'label'"),
        ("a.csv", b"text,label\n", None, "holds no text"),
        ("a.csv", b"label\n1\n", "label", "beside that of the labels"),
        ("a.txt", b"fine\n", "label", "has no columns"),
        ("a.txt", b"\x81\x00\x8d\xff\x90", None, "is not text"),
    ],
)
def test_faults_are_named(tmp_path, name, data, label, message):
    (file := tmp_path / name).write_bytes(data)
    with pytest.raises(DataError, match=message):
        read_samples(file, label=label)
