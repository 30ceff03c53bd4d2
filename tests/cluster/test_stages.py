import re
import shutil
import time

import numpy as np
import pytest
import ray

import pronk
from pronk.backends.common.settings import Settings
from pronk.backends.cpu.runner import CpuRunner
from pronk.cluster import load_cluster
from pronk.engine.request import Request
from pronk.errors import ModelFileError
from pronk.model.checkpoint import open_checkpoint
from tests.cluster.support import (
    PROMPT,
    add_node,
    await_vacancy,
    frozen,
    has_ended,
    kill,
    long_winded,
    outcome,
    stories,
)
from tests.model.adapters.peft_models import lora, xlora
from tests.server.process import wait_until
from tests.shared import data
from tests.tiny import tiny_model


@pytest.fixture(autouse=True)
def vacant(cluster):
    await_vacancy()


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
            each.load_adapter("a", lora("gemma3", 2, target_modules=["embed_tokens", "lm_head", "v_proj"]).path)
        np.testing.assert_array_equal(model.embed([PROMPT], adapter="a"), alone.embed([PROMPT], adapter="a"))


def test_a_tied_embedding_is_held_by_one_stage_only(cluster):
    def n_packed_bytes(runner):
        return sum(matrix.n_bytes for matrix in runner._weights.matrices.values())

    source = tiny_model("llama3").path
    whole = n_packed_bytes(CpuRunner(open_checkpoint(source).decoder, Settings(threads=1)))
    with load_cluster(source, stages=2, threads=1) as model:
        first, last = model._fleet.live[0]._actors
        asked = [
            first.__ray_call__.remote(lambda stage: n_packed_bytes(stage._runner)),
            last.__ray_call__.remote(lambda host: n_packed_bytes(host._model._driver._engine._runner._last)),
        ]
        assert sum(ray.get(asked)) == whole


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
                add_node(cluster)


def test_replicas_of_stages_with_a_tokenizer_and_a_template_of_the_users(cluster, tmp_path):
    (tmp_path / "chat.jinja").write_text("{% for each in messages %}{{ each.content }} said{% endfor %}")
    source, hello = shutil.copy(stories(), tmp_path), [{"role": "user", "content": "Tim"}]  # no tokenizer is beside it
    options = {"threads": 1, "tokenizer": data("stories260K/tok512.bin"), "template": tmp_path / "chat.jinja"}
    requests = [Request(f"Tim had {n} toys.", {"max_tokens": 400, "ignore_eos": True, "seed": n}) for n in range(6)]
    with pronk.load(source, **options) as alone, load_cluster(source, replicas=2, stages=2, **options) as model:
        assert model.chat(hello, seed=1, max_tokens=9) == alone.chat(hello, seed=1, max_tokens=9)
        handles, (lost, kept) = [model.submit(request) for request in requests], model.workers
        next(iter(handles[0]))
        kill(lost[0])
        assert list(map(outcome, handles)) == [outcome(alone.submit(request)) for request in requests]
        assert kept in model.workers and lost not in model.workers


def test_a_model_that_one_node_lacks_or_has_another_of_is_refused(cluster):
    def refusal():
        await_vacancy()
        with pytest.raises(ModelFileError) as caught, load_cluster("copy", stages=2, threads=1):
            pass
        return str(caught.value)

    for folder in cluster.folders:  # so that it is once the first stage that lacks it, and once the last
        shutil.copytree(long_winded(), folder / "copy")
        assert re.fullmatch(r"on node \S+: copy: no such file.*", refusal())
        (folder / "copy").rename(folder / "aside")
    (cluster.folders[0] / "aside").rename(cluster.folders[0] / "copy")
    shutil.copytree(tiny_model("gemma3").path, cluster.folders[1] / "copy")
    assert "copy differs from the last stage's" in refusal()


def test_a_stream_outlives_a_step_that_never_ends_and_then_a_frozen_worker(cluster, caplog):
    request = Request(PROMPT, {"max_tokens": 700, "ignore_eos": True, "seed": 5, "temperature": 1.0})
    with pronk.load(long_winded(), threads=1, device="cpu") as alone:
        expected = outcome(alone.submit(request))
    with load_cluster(long_winded(), stages=2, threads=1, stall_seconds=5) as model:
        next(iter(handle := model.submit(request)))
        model._fleet.live[0]._actors[0].__ray_call__.remote(lambda _: time.sleep(3600))  # its process still answers
        assert outcome(handle) == expected
        assert "a step did not end within 5 s" in caplog.text

        next(iter(handle := model.submit(request)))
        with frozen(model.workers[0][-1]) as process:
            assert model.embed([PROMPT]).shape == (1, model.width)
            assert outcome(handle) == expected
            assert "a worker did not answer within 5 s" in caplog.text
            wait_until(lambda: has_ended(process))
