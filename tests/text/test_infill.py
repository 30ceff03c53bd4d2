import pytest

from pronk.errors import ContextError, UnsupportedError
from pronk.text.infill import Infill
from tests.text.support import byte_tokenizer

FIM_IDS = {"fim_pre_token_id": 260, "fim_suf_token_id": 261, "fim_mid_token_id": 262}


def test_starcoder2_layout_and_end_tokens(starcoder):
    infill = Infill(starcoder)
    expected = "<fim_prefix>def f():\n<fim_suffix>\n    pass<fim_middle>    x"
    assert infill.encode("def f():\n", "\n    pass", middle="    x") == starcoder.encode(expected)
    expected = "<repo_name>project<file_sep>a.py\nA = 1\n<file_sep><fim_prefix>a<fim_suffix>b<fim_middle>"
    assert infill.encode("a", "b", files=[("a.py", "A = 1\n")]) == starcoder.encode(expected)
    assert infill.end_ids == set(range(7))


def test_markers_in_the_code_stay_text(starcoder):
    ids = Infill(starcoder).encode("<fim_middle>", "<|endoftext|>")
    assert [token for token in ids if token in starcoder.special_ids] == [1, 3, 2]


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        (["▁<PRE>", "▁<SUF>", "▁<MID>"], "<s>▁<PRE> a▁<SUF>b▁<MID>c"),
        (["[PREFIX]", "[SUFFIX]", "[MIDDLE]"], "<s>[SUFFIX]b[PREFIX] ac"),
        (["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"], "<s><｜fim▁begin｜> a<｜fim▁hole｜>b<｜fim▁end｜>c"),
    ],
)
def test_only_the_prefix_gets_a_dummy_space(markers, expected):
    tokenizer = byte_tokenizer(markers)
    assert tokenizer.decode(Infill(tokenizer).encode("a", "b", middle="c"), special=True) == expected


def test_a_limit_drops_old_files_and_then_far_text():
    tokenizer = byte_tokenizer(["<P>", "<S>", "<M>"], add_space_prefix=False, **FIM_IDS)
    infill = Infill(tokenizer)

    def text(limit):
        ids = infill.encode("abcdefgh", "stuvwxyz", middle="m", files=[("1", "old"), ("2", "new")], limit=limit)
        return tokenizer.decode(ids, special=True)

    assert text(33) == "<s>1\nold\n2\nnew\n<P>abcdefgh<S>stuvwxyz<M>m"
    assert text(32) == "<s>2\nnew\n<P>abcdefgh<S>stuvwxyz<M>m"
    assert text(13) == "<s><P>cdefgh<S>st<M>m"
    with pytest.raises(ContextError):
        text(4)


def test_a_model_without_the_tokens_is_refused(smol):
    with pytest.raises(UnsupportedError, match="fill in the middle"):
        Infill(smol)
