import pytest

from pronk.errors import OptionError
from pronk.model.parts import Linear
from pronk.model.topology import read_topology
from pronk.quant import formats as f
from tests.shared import data


def matrix(layer, module="mlp.up_proj"):
    return Linear("ffn_up", layer, f"model.layers.{layer}.{module}", None)


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "t.yml").write_bytes(text.encode(encoding))
        return read_topology(tmp_path / "t.yml")

    return read


def test_mistral_rs_example():
    topology = read_topology(data("mistralrs/topologies/isq_and_device.yml"))
    found = [(topology.format_of(matrix(n)), topology.device_of(matrix(n))) for n in (7, 8, 23, 24, 31, 32)]
    assert found == [
        (f.Q3_K, "cuda[0]"),
        (f.Q4_K, "cpu"),
        (f.Q6_K, None),
        (None, None),
        (f.Q8_0, "cuda[0]"),
        (None, None),
    ]


def test_a_type_that_only_mistral_rs_has_is_refused_by_line():
    with pytest.raises(OptionError, match=r"isq_regex\.yml: line 2: unknown quantization type 'afq3'; choose from"):
        read_topology(data("mistralrs/topologies/isq_regex.yml"))


def test_precedence(read):
    topology = read(
        r"""
'/mlp\..*\.weight$/': {isq: q5_0}
/layers\.1\.mlp/: {isq: q5_1}
0-4: {isq: q2k}
2-4: {isq: q3k}
0-3: {isq: q4k}
3-9: {device: CPU}
7: {isq: 8}
"""
    )
    assert [topology.format_of(matrix(n)) for n in (0, 1)] == [f.Q5_0, f.Q5_1]
    attention = [topology.format_of(matrix(n, "self_attn.q_proj")) for n in (1, 2, 3, 7, 8)]
    assert attention == [f.Q2_K, f.Q3_K, f.Q3_K, f.Q8_0, None]
    assert topology.device_of(matrix(3)) == "cpu"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(read, encoding):
    assert read("# é\r\n0 - 2:\r\n  isq: Q4K \r\n", encoding) == read("0-2:\n  isq: Q4K\n")


def test_an_empty_file_selects_nothing(read):
    assert read("# later\n").format_of(matrix(0)) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0-2:\n  isq: Q4K\n8-8:\n  isq: Q4K", "line 3: the range 8-8 is empty"),
        ("\nfirst:\n  isq: Q4K", "line 2: 'first' is not a layer"),
        ("/(/:\n  isq: Q4K", "line 1: bad pattern"),
        ("0:\n  quant: Q4K", "line 2: unknown setting 'quant'"),
        ("0:\n  isq: q4_k_m", "line 2: unknown quantization type"),
        ("0:\n  isq: [Q4K]", "line 2: expected a single value"),
        ("0:\n  device: gpu", "line 2: unknown device 'gpu'"),
        ("0: Q4K", "line 1: expected isq: or device:"),
        ("- 0-8", "line 1: expected selectors"),
        ("0:\n\tisq: Q4K", "line 2: found character"),
        ("\0", "unacceptable character"),
        pytest.param("[" * 600, "recursion", id="deep"),
        pytest.param("#" * (1 << 21), "at most 1,048,576 bytes", id="huge"),
    ],
)
def test_mistakes_name_their_line(read, text, message):
    with pytest.raises(OptionError, match=message) as raised:
        read(text)
    assert "\n" not in str(raised.value)


def test_a_missing_file(tmp_path):
    with pytest.raises(OptionError, match=r"absent\.yml: No such file"):
        read_topology(tmp_path / "absent.yml")
