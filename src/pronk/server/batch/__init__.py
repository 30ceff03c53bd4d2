"""A file of requests, answered into a file of results, without HTTP. A job that is killed resumes where it was.

with Batch("in.jsonl", "out.jsonl", job="what tells this job from others") as batch:
    batch.run(model)  # anything that the server can serve
"""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Self

from pronk.server.batch.answers import Answerer
from pronk.server.batch.fingerprint import fingerprint
from pronk.server.batch.lines import Line, Lines
from pronk.server.batch.rows import Rows
from pronk.server.catalog import Servable

WIDTH = 128  # twice one engine's largest batch, so that the next requests are always ready to join


class Batch:
    """Opening one checks both files, so do it before loading the model.

    `defaults` are body fields for the lines that lack them. Results in `output` are kept if they come from the same
    `job`, `defaults`, lines and contents of the model's `files`; anything else there is refused, and left as it is.
    """

    def __init__(
        self,
        source: str | Path,
        output: str | Path,
        *,
        job: str,
        defaults: Mapping[str, object] | None = None,
        files: Iterable[Path] = (),
    ) -> None:
        self._defaults = dict(defaults or {})
        self._lines = Lines(Path(source), salt=repr((job, sorted(self._defaults.items()))))
        self.rows = Rows(Path(output), self._lines, fingerprint(files))
        self.total, self.n_resumed = self._lines.count, self.rows.count

    def run(self, model: Servable, *, width: int = WIDTH, progress: Callable[[int, int], None] | None = None) -> None:
        """Answer the lines that have no row yet, `width` at a time. `progress` is given the rows done and the total."""
        answerer = Answerer(model, self._defaults)

        async def work(waiting: Iterator[Line]) -> None:
            for line in waiting:
                self.rows.append(line, *await answerer.answer(line))
                if progress:
                    progress(self.rows.count, self.total)
                await asyncio.sleep(0)  # a run of bad lines never waits, and would not hear Ctrl-C

        async def work_together() -> None:
            waiting = self._lines.read(skip=self.rows.has)
            await asyncio.gather(*(work(waiting) for _ in range(width)))

        asyncio.run(work_together())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.rows.close()
