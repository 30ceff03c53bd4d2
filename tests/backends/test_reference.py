import numpy as np
import pytest

from pronk.backends.reference.forward import forward
from pronk.backends.reference.runner import ReferenceRunner
from tests.backends.builders import Design, random_tokens
from tests.backends.conformance import CASES


@pytest.mark.parametrize("case", CASES)
def test_cached_steps_equal_one_uncached_pass(case):
    CASES[case](ReferenceRunner)


def test_attention_weights_are_causal_distributions_within_the_window():
    decoder = Design(windows=(3,)).build()
    trace = forward(decoder, random_tokens(decoder, 8))
    assert [state.shape for state in trace.hidden_states] == [(8, 64)] * 3
    for weights in trace.attention_weights:
        assert weights.shape == (4, 8, 8)
        assert np.allclose(weights.sum(-1), 1)
        assert ((weights > 0) == (np.tri(8) - np.tri(8, k=-3))).all()
