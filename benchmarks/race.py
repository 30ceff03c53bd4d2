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
    rounds: int = 5  # fewer where they are slow. In a single round, the peer's trial is its result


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
    for setting, each in race.theirs.items():
        try:
            trials[setting] = _after_pause(each)
        except ModuleNotFoundError as error:
            peer = f"{race.peer} (needs {error.name})"
    if trials:
        if race.rounds > 1 and (first := next(iter(trials))) != min(trials, key=trials.get):
            trials[first] = _after_pause(race.theirs[first])  # it may have lost only by running cold
        best = min(trials, key=trials.get)
        peer = ", ".join(filter(None, [race.peer, best]))
        theirs = partial(trials.get, best) if race.rounds == rounds == 1 else race.theirs[best]
    for each in filter(None, (race.ours, race.limit)):
        each()
    seconds = [[each and _after_pause(each) for each in (race.ours, race.limit, theirs)] for _ in range(rounds)]
    ours, limit, theirs = (list(filter(None, column)) for column in zip(*seconds, strict=True))
    return Result(race.work, peer, race.bound, race.tokens, ours, theirs, limit)


def _after_pause(each):
    time.sleep(_PAUSE_SECONDS)
    return each()
