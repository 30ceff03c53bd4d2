"""A progress bar that costs nothing, not even an import, unless the work turns out to be slow."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_PATIENCE_SECONDS = 1.0


@contextmanager
def slow_progress(title: str, show: bool | None, unit: str = "B") -> Iterator[Callable[[int, int | None], None]]:
    """Gives `report(done, total)`. With `show` None, the bar appears only on a terminal."""
    started, bar = time.monotonic(), None

    def report(done: int, total: int | None) -> None:
        nonlocal bar
        if bar is None and time.monotonic() - started > _PATIENCE_SECONDS:
            from tqdm import tqdm

            hide = None if show is None else not show
            bar = stack.enter_context(
                tqdm(
                    desc=title, initial=done, total=total, unit=unit, unit_scale=unit == "B", leave=False, disable=hide
                )
            )
        if bar is not None:
            bar.update(done - bar.n)

    with ExitStack() as stack:
        yield report
