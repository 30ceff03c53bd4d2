"""The front of a cluster: a `Model` that checks requests here, and has replicas answer them."""

import asyncio
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, Literal

from pronk.api.adapters import check_source, unknown_adapter, weighted
from pronk.api.jobs import JobMaker, check_request
from pronk.api.model import Floats, Model
from pronk.cluster.fleet import Fleet
from pronk.cluster.host import Description
from pronk.cluster.loop import Loop
from pronk.cluster.plan import Plan, anchored
from pronk.cluster.relay import Relay
from pronk.cluster.replica import Replica
from pronk.cluster.slots import Slot
from pronk.cluster.worker import Location
from pronk.engine.constraints import JsonSchema
from pronk.engine.handle import Handle
from pronk.engine.request import AdapterChoice, Prompt, Request
from pronk.engine.results import Stats
from pronk.errors import Error, UnsupportedError
from pronk.text.chat import ChatTemplate
from pronk.text.tokenizer import Tokenizer

_STATS_SECONDS = 2


class ClusterModel(Model):
    """Made by `load_cluster`. It has no engine, only a thread that talks to the replicas."""

    def __init__(self, plan: Plan, slots: Sequence[Slot]) -> None:
        self._fleet, self._loop = Fleet(plan, slots), Loop()
        try:
            self._loop.run(self._fleet.start())
            about: Description = self._loop.run(self._fleet.run(Replica.describe))
            self.name, self.tokenizer = about.name, Tokenizer(about.vocabulary)
            self.template = ChatTemplate.resolve(self.tokenizer, plan.template or about.template)
        except BaseException:
            self.close()
            raise
        self.context, self.vocab_size, self.width = about.spec.context, about.spec.vocab_size, about.spec.width
        self._jobs = JobMaker(about.spec, self.tokenizer, about.end_ids, about.sampling)

    @property
    def workers(self) -> list[list[Location]]:
        """For each replica that is serving, where each of its stages runs."""
        return [replica.locations for replica in self._fleet.live]

    @property
    def adapters(self) -> Mapping[str, str]:
        return {name: str(source) for name, (source, _) in self._fleet.adapters.copy().items()}

    def load_adapter(self, name: str, source: str | Path) -> None:
        self._loop.run(self._fleet.set_adapter(name, anchored(check_source(source, "adapters"))))

    def unload_adapter(self, name: str) -> None:
        self._loop.run(self._fleet.set_adapter(name, None))

    def submit(self, request: Request) -> Handle:
        if self._loop.is_closed:
            raise Error("the model is closed")
        check_request(request)
        options = request.options.copy()
        if options.get("logits_function") is not None:
            raise UnsupportedError("a logits_function cannot run on a cluster, whose logits stay on the workers")
        for name, _ in weighted(options.get("adapter"), "adapter"):
            if name not in self._fleet.adapters:
                raise unknown_adapter(name, self.adapters)
        if options.get("seed") is None:  # drawn here, so that every replica would give the same samples
            options["seed"] = int.from_bytes(os.urandom(8))
        job = self._jobs.make(replace(request, options=options))
        if isinstance(schema := job.constraint, JsonSchema):  # workers may lack the module of a Pydantic class
            options["constraint"] = JsonSchema(schema.text)
        return Handle(Relay(self._fleet, self._loop, replace(request, prompt=job.prompt, options=options)), job)

    def logits(self, token_ids: Prompt, *, last: int | None = None, adapter: AdapterChoice = None) -> Floats:
        return self._on_any("logits", token_ids, last=last, adapter=adapter)

    def scalings(self, token_ids: Prompt) -> Floats:
        return self._on_any("scalings", token_ids)

    def embed(
        self, texts: str | Iterable[Prompt], *, pooling: Literal["mean", "last"] = "mean", adapter: AdapterChoice = None
    ) -> Floats:
        sendable = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else texts
        return self._on_any("embed", sendable, pooling=pooling, adapter=adapter)

    def stats(self) -> Stats:
        """Summed over the replicas that answer. A replica's totals start over when it does."""

        async def ask_all() -> list[Any]:
            asking = (asyncio.wait_for(each.call("stats"), _STATS_SECONDS) for each in self._fleet.live)
            return await asyncio.gather(*asking, return_exceptions=True)

        rows = [astuple(each) for each in self._loop.run(ask_all()) if isinstance(each, Stats)]
        return Stats(*map(sum, zip(*rows, strict=True)))

    def close(self) -> None:
        self._loop.close()

    def _on_any(self, method: str, *arguments: object, **keywords: object) -> Floats:
        rows: Floats = self._loop.run(self._fleet.run(lambda each: each.call(method, *arguments, keywords=keywords)))
        return rows.copy()  # Ray's is read-only
