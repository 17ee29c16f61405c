"""Informer's ProbSparse attention. Queries, keys and values are [series, head, token, feature]."""

import math

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

#: The paper's c: c ⌈ln L⌉ keys are sampled for each query, and as many queries attend in full.
_SAMPLING_FACTOR = 5
#: A query whose sparsity is this close to the top-k cutoff attends in part. Otherwise rounding
#: errors could change the selection, and the output with it.
_SELECTION_MARGIN = 0.02


def get_sample_size(token_count: int) -> int:
    return min(token_count, _SAMPLING_FACTOR * max(1, math.ceil(math.log(token_count))))


def compute_full_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    scores = (q / math.sqrt(q.shape[-1])) @ k.mT
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    return scores.softmax(-1) @ v


def compute_sampled_scores(q: Tensor, k: Tensor, permutation: Tensor, sample_size: int) -> Tensor:
    """Return [..., query, sample]: query i against keys `permutation[i : i + sample_size]`.

    The indices wrap around. With a random `permutation`, each query has its own uniform sample.
    Samples of adjacent queries overlap, so the scores are a band of a few small matrix products,
    and no key is copied per query.
    """
    token_count = q.shape[-2]
    block_count = math.ceil(token_count / sample_size)
    q = functional.pad(q, (0, 0, 0, block_count * sample_size - token_count)).unflatten(
        -2, (block_count, sample_size)
    )
    offsets = torch.arange(2 * sample_size, device=q.device)
    indices = torch.arange(block_count, device=q.device)[:, None] * sample_size + offsets
    k = k.index_select(-2, permutation[indices.flatten() % token_count]).unflatten(
        -2, (block_count, 2 * sample_size)
    )
    # Reshaping to rows one element longer shifts row i by i, which turns the band into columns.
    skewed = functional.pad((q @ k.mT).flatten(-2), (0, sample_size)).unflatten(
        -1, (sample_size, -1)
    )
    return skewed[..., :sample_size].flatten(-3, -2)[..., :token_count, :]


def compute_prob_sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, permutation: Tensor, sample_size: int, *, causal: bool
) -> Tensor:
    """Attend with each head's `sample_size` least uniform queries; others get the mean of `v`."""
    token_count, position = q.shape[-2], torch.arange(q.shape[-2], device=q.device)
    scores = compute_sampled_scores(q.detach(), k.detach(), permutation, sample_size) / math.sqrt(
        q.shape[-1]
    )
    sparsity = scores.amax(-1) - scores.sum(-1) / token_count
    top_sparsity, selected = functional.pad(sparsity, (0, 1), value=-math.inf).topk(sample_size + 1)
    attention_share = ((top_sparsity[..., :-1] - top_sparsity[..., -1:]) / _SELECTION_MARGIN).clamp(
        max=1
    )[..., None]
    selected = selected[..., :-1, None]
    gather_index = selected.expand(-1, -1, -1, q.shape[-1])
    attended = compute_full_attention(
        q.gather(-2, gather_index), k, v, position <= selected if causal else None
    )
    if causal:
        value_mean = v.cumsum(-2) / (position[:, None] + 1)
    else:
        value_mean = v.mean(-2, keepdim=True).expand_as(v)
    return value_mean.scatter_add(
        -2, gather_index, attention_share * (attended - value_mean.gather(-2, gather_index))
    )


class FullAttention(nn.Module):
    """Full attention from tokens `x` [series, token, feature] to the tokens `source`."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.value, self.output = (nn.Linear(width, width) for _ in range(3))
        self.key = nn.Linear(width, width, bias=False)

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        q, k, v = (
            rearrange(y, "s token (head w) -> s head token w", head=self.heads).contiguous()
            for y in (self.query(x), self.key(source), self.value(source))
        )
        return self.output(
            rearrange(self.attend_heads(q, k, v), "s head token w -> s token (head w)")
        )

    def attend_heads(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return compute_full_attention(q, k, v)


class ProbSparseAttention(FullAttention):
    #: Stored with the weights, so that the output is deterministic. Weights are floats, so the
    #: permutation is stored as its sort keys: any floats give a valid permutation.
    permutation_keys: Tensor

    def __init__(self, width: int, heads: int, token_count: int, *, causal: bool) -> None:
        super().__init__(width, heads)
        self.causal = causal
        self.register_buffer("permutation_keys", torch.rand(token_count))

    def attend_heads(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        sample_size = get_sample_size(len(self.permutation_keys))
        return compute_prob_sparse_attention(
            q, k, v, self.permutation_keys.argsort(), sample_size, causal=self.causal
        )
