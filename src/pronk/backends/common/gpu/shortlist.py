"""Stand in for a row of logits with the few that a GPU picked out, where a draw cannot tell the difference."""

import math

import numpy as np
from numpy.typing import NDArray

from pronk.backends.common.gpu.kernels import BUCKET_DEPTH, N_BUCKETS
from pronk.model.runner import Batch, Cut

_LISTED = BUCKET_DEPTH * N_BUCKETS
_MARGIN = 1.001  # for the sampler's rounding


def output_cuts(batch: Batch) -> list[Cut]:
    return [cut for chunk, cut in zip(batch.chunks, batch.cuts or (), strict=False) for _ in range(chunk.n_outputs)]


def sharpness(cut: Cut) -> float:
    return min(1 / cut.temperature, 1e30) if cut.temperature else 1.0


class Logits:
    """Rows for the sampler, made from the results of `Shortlist`."""

    def __init__(self, n_rows: int, vocab_size: int) -> None:
        self.rows = np.empty((n_rows, vocab_size), np.float32)  # untouched ones cost nothing
        self._finite: dict[int, NDArray[np.intp]] = {}  # for rows that are otherwise minus infinity

    def fill(self, n: int, shortlist: NDArray[np.float32], cut: Cut) -> bool:
        """False if the shortlist is too little, so the whole row must be read."""
        row, earlier = self.rows[n], self._finite.pop(n, None)
        if (others := _unlisted_logit(shortlist, cut, len(row))) is None:
            return False
        columns = shortlist[_LISTED : 2 * _LISTED].astype(np.intp)
        row[earlier if earlier is not None and others == -math.inf else slice(None)] = others
        row[columns] = shortlist[:_LISTED]
        if others == -math.inf:
            self._finite[n] = columns
        return True


def _unlisted_logit(shortlist: NDArray[np.float32], cut: Cut, vocab_size: int) -> float | None:
    """What can stand for every logit that is not listed, if anything can."""
    values, sums, scale = shortlist[:_LISTED], shortlist[2 * _LISTED :], sharpness(cut)
    if not math.isfinite(greatest := float(values.max())):
        return None
    if not cut.temperature:
        return -math.inf
    bound = float(values[-N_BUCKETS:].max())  # every logit above this is listed
    certain, min_p_stops = values > bound, math.exp((bound - greatest) * scale) * _MARGIN < cut.min_p
    if 0 < cut.top_k <= np.count_nonzero(certain) or (min_p_stops and cut.top_p >= 1):
        return -math.inf
    weights = np.exp((values.astype(np.float64) - greatest) * scale)
    total = float(sums @ weights[:N_BUCKETS])
    if cut.top_k or not (min_p_stops or weights[certain].sum() > cut.top_p * total * _MARGIN):
        return None
    share = (total - weights.sum()) / (vocab_size - _LISTED)  # top-p needs only their sum
    return min(greatest + math.log(share) / scale, bound) if share > 0 else -math.inf
