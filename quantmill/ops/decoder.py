"""The fused ops that ONNX Runtime's tools write for decoders with a KV cache."""

import math
from typing import Literal

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from quantmill.ops.attention import attention, rotary_embedding
from quantmill.ops.conversion import is_given, upcast
from quantmill.ops.registry import Role, register_op

_CONTRIB = "com.microsoft"
_FLOAT_CACHE_INPUTS = 12  # Those after them are for a quantized cache, or for a norm that is fused in.


def _has_no_statistics(node: ir.Node) -> bool:
    return not any(value.uses() or value.is_graph_output() for value in node.outputs[1:3])


@register_op("SimplifiedLayerNormalization", since=1, handles=_has_no_statistics)
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, None]:
    return (F.rms_norm(upcast(x), list(x.shape[axis:]), eps=epsilon) * scale).to(scale.dtype), None


@register_op("SkipSimplifiedLayerNormalization", domain=_CONTRIB, handles=_has_no_statistics)
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor | None, ...]:
    total = x + skip if bias is None else x + skip + bias
    return simplified_layer_normalization(total, gamma, epsilon=epsilon)[0], None, None, total


@register_op("RotaryEmbedding", Role.DATA, Role.INDEX, domain=_CONTRIB)
def contrib_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,  # The runtime's kernels ignore it.
) -> Tensor:
    if positions.ndim < 2:  # The position of the first token.
        positions = positions.reshape(1, 1) + torch.arange(x.shape[-2], device=positions.device)
    heads = num_heads if rotary_embedding_dim else x.shape[-1] // (2 * cos.shape[1])
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim
    )


@register_op(
    "GroupQueryAttention",
    *[Role.DATA] * 5,
    Role.INDEX,
    Role.SHAPE,
    Role.DATA,
    Role.DATA,
    Role.INDEX,
    Role.MASK,
    domain=_CONTRIB,
    handles=lambda node: not any(node.inputs[_FLOAT_CACHE_INPUTS:]) and len(node.outputs) < 4,
)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    rotary_positions: Tensor | None = None,
    bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *absent: None,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    counts = [num_heads, kv_num_heads, kv_num_heads]
    packed = torch.cat([query, key, value], 2) if is_given(key) and is_given(value) else query
    query, key, value = packed.unflatten(2, (sum(counts), -1)).transpose(1, 2).split(counts, 1)
    length, total = query.shape[2], int(total_length)
    is_prompt = length == total  # Its rows start at 0, and may be padded on the right.
    starts = (last_positions.to(query.device).long().reshape(-1, 1) + 1 - length) * (not is_prompt)
    positions = starts + torch.arange(length, device=query.device)
    if do_rotary:
        assert cos is not None and sin is not None
        turns = positions if rotary_positions is None else rotary_positions
        query, key = (
            rotary_embedding(x, cos, sin, turns, interleaved=rotary_interleaved, rotary_embedding_dim=2 * cos.shape[1])
            for x in (query, key)
        )
    cache = _appended(past_key, key, positions, total), _appended(past_value, value, positions, total)
    key, value = (part[:, :, :total] for part in cache)
    has_sink, has_window = head_sink is not None or smooth_softmax == 1, 0 <= local_window_size < total
    if is_prompt and bias is None and not (has_sink or has_window):
        y = attention(query, key, value, is_causal=1, scale=scale or None, softcap=softcap)[0]
    else:
        ages = positions[:, None, :, None] - torch.arange(total, device=query.device)
        is_visible = (ages >= 0) & (ages < (local_window_size if has_window else total))
        mask = torch.where(is_visible, query.new_zeros(()) if bias is None else bias[..., :total], -math.inf)
        if has_sink:
            key, value, mask = _with_sink(key, value, mask, query.new_zeros(1) if head_sink is None else head_sink)
        y = attention(query, key, value, mask, scale=scale or None, softcap=softcap)[0]
    assert y is not None
    return y.transpose(1, 2).flatten(2), *cache


def _appended(past: Tensor | None, new: Tensor, positions: Tensor, total: int) -> Tensor:
    """Each row of the batch has a length of its own, and the cache may have room to spare."""
    if not is_given(past) and new.shape[2] == total:
        return new
    past = new[:, :, :0] if past is None else past
    room = F.pad(past, (0, 0, 0, max(total - past.shape[2], 0)))
    return room.scatter(2, positions[:, None, :, None].expand_as(new), new)


def _with_sink(key: Tensor, value: Tensor, mask: Tensor, sink: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A sink is one more key, with a fixed score and a value of zero."""
    mask, scores = torch.broadcast_tensors(mask, sink.reshape(-1, 1, 1))
    return F.pad(key, (0, 0, 0, 1)), F.pad(value, (0, 0, 0, 1)), torch.cat([mask, scores[..., :1]], -1)
