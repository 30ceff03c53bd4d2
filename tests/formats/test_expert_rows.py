import pytest

from pronk.errors import OptionError
from pronk.formats.expert_rows import read_expert_rows
from tests.shared import data

ROWS = [("Dalí, briefly", 0), ('Say "hi"\ntwice', 1)]


def read(tmp_path, text):
    (tmp_path / "rows").write_bytes(text.encode() if isinstance(text, str) else text)
    return [row[1:] for row in read_expert_rows(tmp_path / "rows", 2)]


@pytest.mark.parametrize(
    "text",
    [
        'prompt,expert\n"Dalí, briefly",0\n"Say ""hi""\ntwice",1\n',
        '\ufeffsep=;\r\nPrompt;Expert\r\nDalí, briefly;0,0\r\n;\r\n"Say ""hi""\r\ntwice";1,00',
        'My prompts\n\n"expert"\tnote\t" prompt "\n0\t\tDalí, briefly \n1.0\tx\t"Say ""hi""\ntwice"\n\n',
        '{"rows": [{"prompt": "Dalí, briefly", "expert": 0}, {"prompt": "Say \\"hi\\"\\ntwice", "expert": "1"}]}',
    ],
)
def test_files_as_spreadsheets_save_them(tmp_path, text):
    assert read(tmp_path, text) == ROWS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('prompt,expert\n"a\nb",0\nc,2\n', "line 4: the expert is '2', but should be from 0 to 1"),
        ("prompt,expert\na,0.5\n", "line 2: the expert is '0.5'"),
        ("prompt,expert\na\n", "line 2: the expert is ''"),
        ("prompt,expert\n,1\n", "line 2: the prompt is missing"),
        ("prompt,expert\nadd 1,1,0\n", "line 2: more cells than the header"),
        ("prompt,expert,\nadd 1,1,0\n", "line 2: more cells than the header"),
        ('prompt,expert\na,0\n"b,1\nc,1\n', "line 3: invalid CSV"),
        ("question,expert\na,0\n", "no header"),
        ("prompt,expert\n", "no rows"),
        ("prompt,expert\nDalí,0\n".encode("cp1252"), "not UTF-8"),
        ('{"rows": [{"prompt": "a", "expert": 0}, {"prompt": "b", "expert": true}]}', "row 2: the expert is True"),
        ('{"rows": [{"prompt": "a", "expert": 0, "image_urls": ["a.png"]}]}', "row 1: image_urls"),
    ],
)
def test_a_bad_row_is_named(tmp_path, text, cause):
    with pytest.raises(OptionError, match=cause):
        read(tmp_path, text)


def test_the_csv_and_json_of_mistral_rs_agree():
    from_csv, from_json = (read_expert_rows(data(f"mistralrs/examples/amoe.{kind}"), 2) for kind in ("csv", "json"))
    assert [row[1:] for row in from_csv] == [row[1:] for row in from_json]
    assert [row.expert for row in from_csv] == [0, 1] * 5
