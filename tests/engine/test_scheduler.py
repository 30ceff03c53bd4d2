from pronk.engine.kv_cache import KVCache, longest_sequence
from pronk.engine.pages import PagePool
from pronk.engine.scheduler import Scheduler
from pronk.engine.sequence import TokenSequence
from tests.engine.fakes import spec


def scheduler_of(limits, *prompts):
    cache = KVCache(limits, drop=None)
    scheduler, sequences = Scheduler(limits, cache), [TokenSequence(list(prompt)) for prompt in prompts]
    for sequence in sequences:
        scheduler.add(sequence)
    return scheduler, cache.pools[0], sequences


def step(scheduler):
    """Run a batch with made-up outputs, and return each chunk's start and length."""
    sequences, chunks = scheduler.plan()
    for sequence, chunk in zip(sequences, chunks, strict=True):
        sequence.n_computed += len(chunk.tokens)
        if chunk.n_outputs:
            sequence.tokens.append(0)
            sequence.first_output, sequence.generating = len(sequence.tokens) - 1, True
        scheduler.land(sequence)
    return [(chunk.start, len(chunk.tokens)) for chunk in chunks]


def test_a_long_prompt_takes_small_chunks_beside_a_stream():
    scheduler, _, (_, stream) = scheduler_of(spec(context=2048, max_tokens=256), range(1000), [7])
    scheduler.waiting.move_to_end(stream, last=False)
    assert [step(scheduler), step(scheduler)] == [[(0, 1), (0, 255)], [(1, 1), (255, 64)]]
    scheduler.remove(stream)
    assert step(scheduler) == [(319, 256)]


def test_a_short_prompt_overtakes_a_long_one_without_starving_it():
    scheduler, _, (long, longer) = scheduler_of(spec(context=2048, n_pages=200, max_tokens=256), [1] * 1500, [2] * 1600)
    step(scheduler)
    shorts = [TokenSequence([3 + n] * 200) for n in range(20)]
    for short in shorts:
        scheduler.add(short)
    for _ in range(4):
        step(scheduler)
    assert shorts[0].generating
    assert long.n_computed > 2 * 256
    assert longer in scheduler.waiting


def test_prefixes_that_arrive_together_are_computed_once():
    scheduler, pool, _ = scheduler_of(spec(max_tokens=256), *([*range(70), n] for n in range(3)))
    assert [step(scheduler), step(scheduler)] == [[(0, 71)], [(71, 1), (64, 7), (64, 7)]]
    assert pool.n_held == 5


def test_waiting_for_a_shared_prefix_takes_work_in_proportion_to_it(monkeypatch):
    lookups, key = [], KVCache.key
    monkeypatch.setattr(KVCache, "key", lambda *given: lookups.append(1) or key(*given))
    scheduler, _, (*_, last) = scheduler_of(spec(context=7000, n_pages=300), *([*range(6400), n] for n in range(4)))
    while not last.generating:
        step(scheduler)
    assert len(lookups) < 5 * 4 * 200


def test_a_removed_sequence_leaves_its_prefix_cached():
    scheduler, pool, (first,) = scheduler_of(spec(), range(200))
    step(scheduler), step(scheduler)
    scheduler.remove(first)
    assert pool.n_held == 0
    scheduler.add(TokenSequence(list(range(200))))
    assert step(scheduler) == [(96, 48)]


def test_the_newest_is_preempted_and_resumes():
    scheduler, _, (old, new) = scheduler_of(spec(n_pages=3), [1] * 20, [2] * 20)
    for _ in range(46):
        step(scheduler)
    assert (scheduler.running, list(scheduler.waiting), scheduler.n_preemptions) == ([old], [new], 1)
    scheduler.remove(old)
    assert step(scheduler) == [(0, 33)]


def test_a_window_frees_old_pages():
    limits = spec(windows=(33,), n_pages=2)
    scheduler, _, (sequence,) = scheduler_of(limits, range(150))
    for _ in range(80):
        assert step(scheduler)
    assert len(sequence.tokens) > 200 and longest_sequence(limits) == limits.context
    assert longest_sequence(spec(windows=(34,), n_pages=2)) == 64


def test_batches_in_flight_are_disjoint_and_even():
    scheduler, _, sequences = scheduler_of(spec(depth=2), [1], [2], [3], [4])
    assert [scheduler.plan()[0] for _ in range(3)] == [sequences[:2], sequences[2:], []]


def test_pages_come_blank_then_untouched_then_least_recently_used():
    pool = PagePool(5)
    for page in [pool.allocate() for _ in range(4)][::-1]:
        if page % 2:
            pool.publish(page, page)
        pool.release(page)
    pool.release(pool.share(3))
    assert [pool.allocate() for _ in range(5)] == [0, 2, 4, 1, 3]
    assert not pool.cached
