from importlib import import_module
from random import Random

import pytest

from fuzz import TARGETS, attempt


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_its_seeds_and_survives_their_mutations(name):
    target, random = import_module(f"fuzz.{name}"), Random(0)
    seeds = list(target.seeds())
    assert seeds
    for seed in seeds:
        assert attempt(target, seed) is None
        if hasattr(target, "mutate"):
            attempt(target, target.mutate(seed, random))
