import numpy as np
import pytest

import pronk
from pronk.cluster import load_cluster
from pronk.engine.request import Request
from tests.cluster.support import NODE, PROMPT, kill, long_winded, outcome
from tests.model.adapters.peft_models import lora, xlora
from tests.tiny import tiny_model


def test_three_stages_with_mixed_windows_answer_as_one_process_does(cluster):
    source, options = tiny_model("gemma3").path, {"threads": 1, "adapters": {"a": lora("gemma3").path}}
    options |= {"cache_tokens": 640, "device": "cpu"}  # so few that sequences are set aside while others are in flight
    choices = [{}, {"adapter": "a"}, {"prompt_logprobs": 2}, {"constraint": pronk.Regex("[a-f]{9} end")}] * 3
    requests = [Request(PROMPT[7 * n :], {"max_tokens": 90, "seed": n, **each}) for n, each in enumerate(choices)]
    with pronk.load(source, **options) as alone, load_cluster(source, stages=3, **options) as model:
        assert len({stage.node for stage in model.workers[0]}) == 2
        handles = [model.submit(request) for request in requests]
        assert list(map(outcome, handles)) == [outcome(alone.submit(request)) for request in requests]
        for each in (model, alone):
            each.load_adapter("a", lora("gemma3", 2).path)
        np.testing.assert_array_equal(model.embed([PROMPT], adapter="a"), alone.embed([PROMPT], adapter="a"))


def test_an_xlora_runs_over_stages(cluster):
    source, options = tiny_model("llama").path, {"threads": 1, "device": "cpu", "xlora": xlora("llama").path}
    with pronk.load(source, **options) as alone, load_cluster(source, stages=2, **options) as model:
        np.testing.assert_array_equal(model.logits(PROMPT), alone.logits(PROMPT))


@pytest.mark.parametrize("loss", ["first stage", "node"])
def test_a_stream_outlives(cluster, loss):
    request = Request(PROMPT, {"max_tokens": 700, "ignore_eos": True, "seed": 5, "temperature": 1.0})
    with pronk.load(long_winded(), threads=1, device="cpu") as alone:
        expected = outcome(alone.submit(request))
    with load_cluster(long_winded(), stages=2, threads=1) as model:
        handle, (stages,) = model.submit(request), model.workers
        next(iter(handle))
        if loss == "node":
            kill(next(stage for stage in stages if stage.node != cluster.head_node.node_id))
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        else:
            kill(stages[0])
        try:
            assert outcome(handle) == expected
            assert not set(model.workers[0]) & set(stages)
        finally:
            if not cluster.worker_nodes:
                cluster.add_node(**NODE)
