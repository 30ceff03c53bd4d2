"""The one forward pass. Every architecture and every back end runs this."""

from collections.abc import Callable

from pronk.model.ops import Ops, Routing, Value
from pronk.model.parts import Attention, Decoder, FeedForward, Linear, Mixture, Norm


def embed(ops: Ops[Value, Routing], decoder: Decoder) -> Value:
    x = ops.embed(decoder.embedding, decoder.embedding_scale)
    return ops.low_rank(x, None, decoder.embedding) if decoder.embedding.adaptable else x


def run_layer(ops: Ops[Value, Routing], decoder: Decoder, index: int, x: Value) -> Value:
    """The last layer returns only the rows that the batch asks for."""
    layer = decoder.layers[index]
    attended = _attend(ops, layer.attention, index, ops.norm(x, layer.attention_norm))
    x = ops.add(x, _norm_if(ops, attended, layer.attention_out_norm))
    is_last = index == len(decoder.layers) - 1
    if is_last and not layer.n_running_sums:  # the other rows have left their keys and values, and are done
        x = ops.keep_outputs(x)
    fed = _feed_forward(ops, layer.feed_forward, index, ops.norm(x, layer.feed_forward_norm))
    x = ops.add(x, _norm_if(ops, fed, layer.feed_forward_out_norm))
    return ops.keep_outputs(x) if is_last and layer.n_running_sums else x


def final_hidden(ops: Ops[Value, Routing], decoder: Decoder, x: Value) -> Value:
    return ops.norm(x, decoder.final_norm)


def logits(ops: Ops[Value, Routing], decoder: Decoder, hidden: Value) -> Value:
    scores = _project(ops, hidden, decoder.head)
    return ops.softcap(scores, decoder.logit_softcap) if decoder.logit_softcap else scores


def _attend(ops: Ops[Value, Routing], attention: Attention, index: int, x: Value) -> Value:
    q, k, v = (_project(ops, x, linear) for linear in (attention.q, attention.k, attention.v))
    q, k = _norm_if(ops, q, attention.q_norm), _norm_if(ops, k, attention.k_norm)
    if attention.rope:
        q, k = (ops.rope(value, attention.rope, attention.heads.size) for value in (q, k))
    return _project(ops, ops.attention(q, k, v, attention.heads, index), attention.out)


def _feed_forward(ops: Ops[Value, Routing], block: FeedForward | Mixture, index: int, x: Value) -> Value:
    if isinstance(block, FeedForward):
        return _expand_and_contract(ops, block, x, lambda value, name: _project(ops, value, getattr(block, name)))
    scores = _project(ops, x, block.router)
    routing = ops.route(ops.running_mean(scores, index) if block.averaged else scores, block.top_k, block.renormalise)

    def project(value: Value, name: str) -> Value:
        experts: list[Linear] = [getattr(expert, name) for expert in block.experts]
        return ops.expert_linear(value, experts, routing)

    return ops.combine(_expand_and_contract(ops, block.experts[0], ops.dispatch(x, routing), project), routing)


def _expand_and_contract(
    ops: Ops[Value, Routing], block: FeedForward, x: Value, project: Callable[[Value, str], Value]
) -> Value:
    if block.gate:
        inner = ops.activate(project(x, "gate"), block.activation, times=project(x, "up"))
    else:
        inner = ops.activate(project(x, "up"), block.activation, times=None)
    return project(inner, "down")


def _project(ops: Ops[Value, Routing], x: Value, linear: Linear) -> Value:
    y = ops.linear(x, linear)
    return ops.low_rank(y, x, linear) if linear.adaptable else y


def _norm_if(ops: Ops[Value, Routing], x: Value, norm: Norm | None) -> Value:
    return ops.norm(x, norm) if norm else x
