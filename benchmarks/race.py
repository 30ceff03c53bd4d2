"""How everything is timed: the contestants alternate, and a ratio is the median of each round's own."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from statistics import median

Timer = Callable[[], float]  # does the work once, and gives its seconds
_PAUSE_SECONDS = 0.05  # lets the other contestant's threads fall asleep


@dataclass
class Race:
    work: str
    ours: Timer
    peer: str = ""
    theirs: Mapping[str, Timer] = field(default_factory=dict)  # by setting; the fastest in a trial runs the rounds
    bound: str = ""  # what `limit` is
    limit: Timer | None = None  # the least that the work could take
    tokens: int = 0  # if the result is a rate
    rounds: int = 5  # fewer where they are slow. A single round has no trial before it


@dataclass
class Result:
    """Each list has the seconds of every round, or nothing."""

    work: str
    peer: str
    bound: str
    tokens: int
    ours: list[float]
    theirs: list[float]
    limit: list[float]

    @property
    def ratio(self):
        """Above 1, pronk is the faster."""
        return self._over_ours(self.theirs)

    @property
    def share(self):
        return self._over_ours(self.limit)

    def rate(self, seconds):
        return self.tokens / median(seconds)

    def _over_ours(self, seconds):
        return median(other / ours for other, ours in zip(seconds, self.ours, strict=True)) if seconds else None


def timed(work, *arguments, **options):
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def timer(work, *arguments, **options):
    return partial(timed, work, *arguments, **options)


def each_attention(theirs, choices=(True, False)):
    """llama.cpp's settings, from a timer that takes whether to use flash attention."""
    return {"flash attention" if flash else "plain attention": partial(theirs, bool(flash)) for flash in choices}


def measure(race, rounds=None):
    """Without its peer installed, pronk runs alone."""
    rounds, trials, peer, theirs = rounds or race.rounds, {}, race.peer, None
    try:
        trials = {setting: _after_pause(each) for setting, each in race.theirs.items()}
    except ModuleNotFoundError as error:
        peer += f" (needs {error.name})"
    if trials:
        best = min(trials, key=trials.get)
        peer, theirs = ", ".join(filter(None, [peer, best])), race.theirs[best]
    first = _after_pause(race.ours), race.limit and _after_pause(race.limit), min(trials.values(), default=None)
    timers = race.ours, race.limit, theirs
    if race.rounds == rounds == 1:
        seconds = [first]
    else:
        seconds = [[each and _after_pause(each) for each in timers] for _ in range(rounds)]
    ours, limit, theirs = (list(filter(None, column)) for column in zip(*seconds, strict=True))
    return Result(race.work, peer, race.bound, race.tokens, ours, theirs, limit)


def _after_pause(each):
    time.sleep(_PAUSE_SECONDS)
    return each()
