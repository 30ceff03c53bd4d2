"""What every back end must compute. Each case takes `make(decoder, settings)` and compares with the NumPy reference.

@pytest.mark.parametrize("case", CASES)
def test_conformance(case):
    CASES[case](SomeRunner)
"""

from dataclasses import replace
from functools import partial

import numpy as np

from pronk.backends.common.settings import KvType, Settings
from pronk.backends.reference.forward import forward
from pronk.model.parts import Activation
from pronk.quant.formats import BF16, F16, Q4_K, Q6_K, Q8_0, BlockFormat
from tests.backends.builders import KERNEL_FORMATS, Design, feed, random_tokens

SETTINGS = Settings(kv_type=KvType.F32, cache_tokens=2048, max_tokens=128, max_outputs=128)
EXACT = 1e-4
EIGHT_BIT = 0.05  # activations or the cache may be rounded to bytes


def assert_close(got, want, tolerance):
    """The worst row's error, relative to the size of the rows."""
    assert got.shape == want.shape
    error = np.sqrt(((got - want) ** 2).mean(-1).max() / (want**2).mean())
    assert error < tolerance, f"relative error {error:.2g}"


def agrees(design, make, *, lengths=(45,), chunks=(1, 2, 3, 4, 5, 7, 23), tolerance=EXACT, **settings):
    decoder = design.build()
    sequences = [random_tokens(decoder, length, seed) for seed, length in enumerate(lengths)]
    results = feed(make(decoder, replace(SETTINGS, **settings)), sequences, chunks)
    for tokens, got in zip(sequences, results, strict=True):
        assert_close(got, forward(decoder, tokens).logits, tolerance)


def weight_format(form, make):
    if isinstance(form, BlockFormat):
        width, inner = (256, 512) if form.block == 256 else (96, 288)
        design = Design((form,), width, inner, n_layers=1, n_heads=width // 32, n_kv_heads=1, head_size=32)
        agrees(design, make, tolerance=EIGHT_BIT)
    else:
        agrees(Design((form,), width=68, inner=172, n_layers=1), make, tolerance=0.02 if form is BF16 else EXACT)


def only_wanted_rows(make):
    decoder = Design().build()
    sequences = [random_tokens(decoder, length, length) for length in (30, 9, 1)]
    runner = make(decoder, SETTINGS)
    for tokens, got in zip(sequences, feed(runner, sequences, [4], last_only=True), strict=True):
        assert_close(got, forward(decoder, tokens).logits[-1:], EXACT)


def hidden_states(make):
    decoder = Design().build()
    tokens = random_tokens(decoder, 9)
    (hidden,) = feed(make(decoder, SETTINGS), [tokens], [5], want_hidden=True)
    assert_close(hidden @ decoder.head.weight.to_floats().T, forward(decoder, tokens).logits, EXACT)


def ranges_of_layers(make):
    decoder = Design(n_layers=3, windows=(None, 6, None), tied=True).build()
    stages = [make(decoder, replace(SETTINGS, layers=range(n, n + 1))) for n in range(3)]
    tokens = random_tokens(decoder, 14)
    assert_close(feed(stages, [tokens], [9, 1])[0], forward(decoder, tokens).logits, EXACT)


DESIGNS = {
    "odd shapes": Design(width=36, inner=172, vocab=33, n_heads=6, n_kv_heads=6, head_size=6),
    "small heads": Design(n_heads=8, n_kv_heads=4, head_size=8, tied=True),
    "large shared heads": Design(n_heads=7, n_kv_heads=1, head_size=128, n_layers=1),
    "layer norm, biases, gelu": Design(biases=True, gated=False, activation=Activation.GELU_TANH, windows=(11,)),
    "head norms, a layer without rope": Design(head_norms=True, activation=Activation.RELU),
    "soft caps, mixed windows": Design(gemma=True, windows=(7, None), activation=Activation.GELU_TANH),
    "partial rope": Design(head_size=24, rotated=12),
    "experts": Design(n_experts=5),
    "unnormalised experts with biases": Design(n_experts=3, top_k=1, renormalise=False, biases=True, gated=False),
}
_MIXED = Design((Q4_K, Q6_K, F16, Q8_0, BF16), 256, 256, n_layers=1, head_size=64)
_LONG = Design(n_heads=3, n_kv_heads=1, windows=(None, 270))

CASES = {
    **{form.name: partial(weight_format, form) for form in KERNEL_FORMATS},
    **{name: partial(agrees, design) for name, design in DESIGNS.items()},
    "mixed formats": partial(agrees, _MIXED, tolerance=EIGHT_BIT),
    "quantized experts": partial(agrees, Design((Q8_0,), n_experts=2, n_layers=1), tolerance=EIGHT_BIT),
    "several sequences": partial(agrees, Design(short_context=20), lengths=(40, 3, 17, 33)),
    "long sequences": partial(agrees, _LONG, lengths=(600,), chunks=(128, 126, 1, 1, 1, 40, 3)),
    "float16 cache": partial(agrees, Design(), kv_type=KvType.F16, tolerance=0.005),
    "8-bit cache": partial(agrees, Design(), kv_type=KvType.Q8, tolerance=EIGHT_BIT),
    "only wanted rows": only_wanted_rows,
    "hidden states": hidden_states,
    "ranges of layers": ranges_of_layers,
}
