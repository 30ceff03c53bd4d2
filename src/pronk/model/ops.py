"""The seam between the decoder and the back ends: a dozen plain operations on [rows, width] values."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from pronk.model.parts import Activation, Heads, Linear, Norm, Rope

Value = TypeVar("Value")
Routing = TypeVar("Routing")


class Ops(Protocol[Value, Routing]):
    """A value has one row per token of the step. Which tokens, and at which positions, is the back end's business."""

    def embed(self, table: Linear, scale: float) -> Value:
        """Each token's row of the table, times `scale`."""

    def norm(self, x: Value, norm: Norm) -> Value: ...

    def linear(self, x: Value, linear: Linear) -> Value: ...

    def low_rank(self, y: Value, x: Value | None, linear: Linear) -> Value:
        """`y` is what `linear` made of `x`, or of the tokens if None. Apply each row's own adapters: see `LowRank`."""

    def add(self, x: Value, y: Value) -> Value: ...

    def activate(self, x: Value, activation: Activation, times: Value | None) -> Value:
        """`activation(x)`, multiplied by `times` if given."""

    def softcap(self, x: Value, cap: float) -> Value:
        """`cap * tanh(x / cap)`."""

    def rope(self, x: Value, rope: Rope, head_size: int) -> Value:
        """Turn each head by its token's position."""

    def attention(self, q: Value, k: Value, v: Value, heads: Heads, layer: int) -> Value:
        """Add k and v to the layer's cache, then attend causally within each sequence."""

    def running_mean(self, x: Value, layer: int) -> Value:
        """The mean of each row and all before it in its sequence. Each position's sum stays in the layer's pages."""

    def route(self, scores: Value, top_k: int, renormalise: bool) -> Routing:
        """Choose each row's `top_k` experts, the lowest index on a tie, and weigh them by the softmax of `scores`."""

    def dispatch(self, x: Value, routing: Routing) -> Value:
        """One copy of each row for each expert that it chose."""

    def expert_linear(self, x: Value, experts: Sequence[Linear], routing: Routing) -> Value:
        """Apply to each dispatched row its own expert's linear map."""

    def combine(self, x: Value, routing: Routing) -> Value:
        """The weighted sum of each token's dispatched rows."""

    def keep_outputs(self, x: Value) -> Value:
        """Only the rows whose result the batch asks for."""
