"""llama2.c's generator, xorshift64*, so that its seeded stories repeat. Its whole state is one integer."""

_ALL_BITS = (1 << 64) - 1


def first_state(seed: int, sample: int = 0) -> int:
    """The seed itself, as in llama2.c. Further samples, and zero (where xorshift would stay), go through SplitMix64."""
    state = seed & _ALL_BITS
    if sample or not state:
        state = state + (sample + 1) * 0x9E3779B97F4A7C15 & _ALL_BITS
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _ALL_BITS
        state = (state ^ state >> 27) * 0x94D049BB133111EB & _ALL_BITS
        state ^= state >> 31
    return state or 1


def toss(state: int) -> tuple[int, int]:
    """A coin below 2**24, and the next state."""
    state ^= state >> 12
    state ^= state << 25 & _ALL_BITS
    state ^= state >> 27
    return (state * 0x2545F4914F6CDD1D & _ALL_BITS) >> 40, state
