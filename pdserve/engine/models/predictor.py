"""Multi-token prediction: one more layer, which guesses the token after next from a hidden state and the next token.

Its KV at a position is made of those two alone. So a step writes it for every token without attending, and attends
only where a draft is wanted. For a further draft, its own output stands in for the decoder's hidden state.
"""

from pdserve.engine.models.decoder import Decoder, Ops, Tensor


def store(decoder: Decoder, ops: Ops, hidden: Tensor, following: Tensor) -> tuple[Tensor, Tensor]:
    """Writes the layer's KV, and returns its queries and residual.

    `hidden` is the result of `Decoder.forward`, and `following` the embedding of the token after each of its rows.
    Both are [token, hidden], and may be overwritten.
    """
    assert decoder.predictor
    predictor = decoder.predictor
    layer = decoder.predictor.layer
    of_token, _ = ops.norm_linear(following, None, predictor.token_norm, predictor.from_token)
    of_hidden, _ = ops.norm_linear(hidden, None, predictor.hidden_norm, predictor.from_hidden)
    qkv, residual = ops.norm_linear(of_token, of_hidden, layer.attention_norm, layer.qkv)
    return ops.rope_and_store(qkv, layer, len(decoder.layers)), residual


def predict(decoder: Decoder, ops: Ops, hidden: Tensor, following: Tensor) -> Tensor:
    """`store`, and the rest of the layer. -> what `Decoder.logits` takes, for the token after each `following`"""
    assert decoder.predictor
    q, residual = store(decoder, ops, hidden, following)
    x, residual = decoder.after_attention(ops, ops.attend(q, len(decoder.layers)), residual, decoder.predictor.layer)
    return ops.add_norm(x, residual, decoder.predictor.final_norm)[0]
