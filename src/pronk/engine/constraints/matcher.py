"""One sequence's place in its grammar."""

from typing import TYPE_CHECKING

from pronk.engine.constraints.lark import GrammarError
from pronk.engine.constraints.native import sound
from pronk.engine.constraints.text import refusal

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Matcher:
    """Follows the tokens of one sequence and says which may come next. Use it from one thread at a time."""

    def __init__(self, parser: "LLMatcher", mask_bytes: int) -> None:
        self._parser = parser
        self._mask_bytes = mask_bytes

    def fill_mask(self, address: int) -> None:
        """Write ceil(vocab_size / 32) uint32 words at `address`: bit t % 32 of word t // 32 is set if t is allowed."""
        self._parser.unsafe_compute_mask_ptr(address, self._mask_bytes)
        self._check()

    def allows(self, token: int) -> bool:
        """Whether the mask would allow `token`, at a fraction of its cost. Only for a place where none is forced."""
        allowed = self._parser.validate_tokens([token]) == 1
        self._check()
        return allowed

    def consume(self, token: int) -> None:
        """Advance past a token that the mask allows."""
        self._parser.consume_token(token)
        self._check()

    def forced_tokens(self) -> list[int]:
        """The tokens that must come next, as the tokenizer would write their text. They are not yet consumed."""
        tokens = self._parser.compute_ff_tokens()
        self._check()
        return tokens

    @property
    def finished(self) -> bool:
        """Whether the match is complete and nothing but an end token can follow."""
        return self._parser.is_stopped() and not self._parser.is_error()

    def copy(self) -> "Matcher":
        """An independent matcher at the same place."""
        return Matcher(self._parser.deep_copy(), self._mask_bytes)

    def _check(self) -> None:
        # A failed parser offers the end token, which would pass off broken output as complete.
        try:
            sound(self._parser)
        except GrammarError as error:
            if "KeyboardInterrupt" in str(error):  # it struck while llguidance was calling our tokenizer
                raise KeyboardInterrupt from None
            raise refusal(f"the constraint cannot be followed any further: {error}") from None
