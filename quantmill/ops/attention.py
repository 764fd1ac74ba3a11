"""The fused ops of transformers."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from quantmill.ops.casts import torch_type
from quantmill.ops.registry import NotNative, Role, register_op


@register_op("Attention", *[Role.DATA] * 3, Role.MASK, Role.DATA, Role.DATA, Role.INDEX, since=23)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    output_count: int = 1,
) -> tuple[Tensor | None, ...]:
    packed = query.ndim == 3
    if packed:
        query, key, value = _heads(query, q_num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    past = 0
    if past_key is not None and past_value is not None:
        past, key, value = past_key.shape[2], torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)
    fused = output_count < 4 and softcap <= 0
    right = 0 if is_causal else right_window_size
    # The fastest kernels take a causal flag, but no mask.
    triangular = fused and mask is None and key_counts is None and (past, left_window_size, right) == (0, -1, 0)
    visible = [] if triangular else _visible(query, key, past, key_counts, left_window_size, right)
    bias = _bias(mask, visible, query, key)
    keys, values = _repeat_heads(key, query), _repeat_heads(value, query)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if fused:
        y, shown = F.scaled_dot_product_attention(query, keys, values, bias, is_causal=triangular, scale=scale), None
    else:
        stages = _score_stages(query, keys, bias, scale, softcap, softmax_precision)
        y, shown = stages[-1] @ values, stages[qk_matmul_output_mode]
    return y.transpose(1, 2).flatten(2) if packed else y, key, value, shown


@register_op("MultiHeadAttention", domain="com.microsoft", handles=lambda n: len(n.inputs) < 9 and len(n.outputs) < 4)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    padding: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Tensor | None, ...]:
    if key is None or value is None or key.ndim != 3 or (padding is not None and len(padding) != len(query)):
        raise NotNative
    if bias is not None:
        parts = bias.split([query.shape[2], key.shape[2], value.shape[2]])
        query, key, value = query + parts[0], key + parts[1], value + parts[2]
    if padding is not None:
        positions = torch.arange(key.shape[1] + (0 if past_key is None else past_key.shape[2]), device=key.device)
        is_visible = positions < padding[:, None] if padding.ndim == 1 else padding > 0
        scores = (~is_visible * mask_filter_value).to(query.dtype).reshape(len(query), 1, -1, len(positions))
        attention_bias = scores if attention_bias is None else scores + attention_bias
    operands = query, key, value, attention_bias, past_key, past_value
    return attention(
        *operands, is_causal=unidirectional, scale=scale or None, q_num_heads=num_heads, kv_num_heads=num_heads
    )


@register_op("RotaryEmbedding", *[Role.DATA] * 3, Role.INDEX, since=23)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _heads(x, num_heads) if x.ndim == 3 else x
    width = rotary_embedding_dim or heads.shape[-1]
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    cos, sin = cos[:, None, :, : width // 2], sin[:, None, :, : width // 2]
    pair_axis = -1 if interleaved else -2
    real, imaginary = heads[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    y = torch.stack([cos * real - sin * imaginary, sin * real + cos * imaginary], pair_axis).flatten(-2)
    if width < heads.shape[-1]:
        y = torch.cat([y, heads[..., width:]], -1)
    return y.transpose(1, 2).flatten(2) if x.ndim == 3 else y


def _heads(x: Tensor, count: int) -> Tensor:
    return x.unflatten(2, (count, -1)).transpose(1, 2)


def _repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    return x if x.shape[1] == query.shape[1] else x.repeat_interleave(query.shape[1] // x.shape[1], 1)


def _visible(query: Tensor, key: Tensor, past: int, key_counts: Tensor | None, left: int, right: int) -> list[Tensor]:
    """Return the conditions under which a query sees a key. A negative `left` or `right` sets no limit."""
    columns = torch.arange(key.shape[2], device=query.device)
    rows = torch.arange(past, past + query.shape[2], device=query.device)[:, None]
    conditions = []
    if key_counts is not None:
        key_counts = key_counts.reshape(-1, 1, 1, 1)
        rows = rows + key_counts - query.shape[2]
        conditions.append(columns < key_counts)
    if left >= 0:
        conditions.append(columns >= rows - left)
    if right >= 0:
        conditions.append(columns <= rows + right)
    return conditions


def _bias(mask: Tensor | None, visible: list[Tensor], query: Tensor, key: Tensor) -> Tensor | None:
    if mask is None and not visible:
        return None
    bias = query.new_zeros(1, 1, 1, 1)
    if mask is not None:
        bias = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask.to(query.dtype)
        if bias.shape[-1] < key.shape[2]:
            bias = F.pad(bias, (0, key.shape[2] - bias.shape[-1]), value=-math.inf)
    for condition in visible:
        bias = torch.where(condition, bias, -math.inf)
    return bias


def _score_stages(
    query: Tensor, key: Tensor, bias: Tensor | None, scale: float, softcap: float, softmax_type: int
) -> tuple[Tensor, ...]:
    """Return the scores raw, capped, masked and as probabilities."""
    raw = (query * scale) @ key.transpose(-1, -2)
    capped = softcap * torch.tanh(raw / softcap) if softcap > 0 else raw
    dtype = torch_type(softmax_type) if softmax_type else None
    if bias is None:
        return raw, capped, capped, capped.softmax(-1, dtype=dtype).to(query.dtype)
    masked = capped + bias
    blind = bias.isneginf().all(-1, keepdim=True)  # A query that sees no key gives zeros, and no NaN gradient.
    probabilities = masked.masked_fill(blind, 0).softmax(-1, dtype=dtype).masked_fill(blind, 0)
    return raw, capped, masked, probabilities.to(query.dtype)
