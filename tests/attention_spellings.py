"""Ways in which people write attention and its masks, each with the masks that should be found in it."""

import math

import torch
import torch.nn.functional as F
from helpers import Function
from torch import nn

HEADS, SIZE, LONGEST = 4, 8, 128
LOWEST = torch.finfo(torch.float32).min


def projected(attend, **members):
    """A layer around a function of (self, query, key, value, padding), where padding is 1 for real tokens."""

    def forward(self, x, padding):
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        return attend(self, q, k, v, padding).transpose(1, 2).contiguous().view(*x.shape)

    model = Function(forward, qkv=nn.Linear(HEADS * SIZE, 3 * HEADS * SIZE))
    for name, tensor in members.items():
        model.register_buffer(name, tensor)
    return model


def inputs(length, batch=2):
    return torch.randn(batch, length, HEADS * SIZE), (
        torch.arange(length) < length - 3 * torch.arange(batch)[:, None]
    ).long()


def scores(q, k):
    return q @ k.transpose(-2, -1) / math.sqrt(SIZE)


def ones(q, **options):
    return torch.ones(q.shape[2], q.shape[2], **options)


def positions(q):
    return torch.arange(q.shape[2])


def filled_in_place(self, q, k, v, padding):
    mask = torch.full((q.shape[2], q.shape[2]), LOWEST)
    mask.masked_fill_(positions(q) < (positions(q) + 1).view(-1, 1), 0)
    keys = 1.0 - padding[:, None, None, :].expand(-1, 1, q.shape[2], -1).float()
    weights = q @ k.mT
    weights *= SIZE**-0.5
    weights += mask[None, None] + keys.masked_fill(keys.bool(), LOWEST)
    return F.softmax(torch.max(weights, torch.tensor(LOWEST)), -1, dtype=torch.float32).type_as(v) @ v


def heads_in_the_batch(self, q, k, v, padding):
    batch, _, length, _ = q.shape
    q, k, v = (each.reshape(batch * HEADS, length, SIZE) for each in (q * SIZE**-0.5, k, v))
    weights = torch.bmm(q, k.transpose(1, 2)).view(batch, HEADS, length, length) + ((1 - padding) * -1e4)[:, None, None]
    weights = F.dropout(weights.view(-1, length, length).softmax(2), 0.1, self.training)
    return torch.bmm(weights, v).view(batch, HEADS, length, SIZE)


def by_einsum(self, q, k, v, padding):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    weights = torch.einsum("b i h d, b j h d -> b h i j", q, k) * q.shape[-1] ** -0.5
    weights = weights.masked_fill(~padding.bool()[:, None, None], -torch.finfo(q.dtype).max)
    weights = weights - weights.amax(-1, keepdim=True).detach()
    return torch.einsum("...hij,...jhd->...ihd", weights.softmax(-1), v).transpose(1, 2)


def transposed_tutorial_mask(q):
    mask = (torch.triu(ones(q)) == 1).transpose(0, 1)
    return mask.float().masked_fill(mask == 0, float("-inf")).masked_fill(mask == 1, 0.0)


def fused(mask, **options):
    return lambda self, q, k, v, padding: F.scaled_dot_product_attention(q, k, v, mask(self, q, padding), **options)


def by_hand(masked):
    return lambda self, q, k, v, padding: masked(self, scores(q, k), padding).softmax(-1) @ v


def stored(self, s):
    return self.triangle[:, :, : s.shape[2], : s.shape[2]]


def distances(q):
    return positions(q)[:, None] - positions(q)


CAUSAL, PADDING, BOTH = ("causal",), ("padding",), ("causal", "padding")
SPELLINGS = {
    "no mask": (fused(lambda *_: None), ()),
    "is_causal": (fused(lambda *_: None, is_causal=True), CAUSAL),
    "boolean padding": (fused(lambda self, q, padding: padding.bool()[:, None, None]), PADDING),
    "repeated padding": (fused(lambda self, q, p: (p != 0)[:, None, None].repeat(1, HEADS, q.shape[2], 1)), PADDING),
    "tril": (fused(lambda self, q, p: ones(q, dtype=torch.bool).tril() & (p == 1)[:, None, None]), BOTH),
    "not triu": (fused(lambda self, q, p: ~(ones(q).triu(1).bool() | (p == 0)[:, None, None])), BOTH),
    "product of masks": (fused(lambda self, q, p: (ones(q).tril() * p[:, None, None]).bool()), BOTH),
    "tutorial": (fused(lambda self, q, p: transposed_tutorial_mask(q)), CAUSAL),
    "logarithm": (fused(lambda self, q, p: ones(q).tril().log()), CAUSAL),
    "window": (fused(lambda self, q, p: (distances(q) >= 0) & (distances(q) < 20)), ("causal", "window")),
    "distance": (fused(lambda self, q, p: distances(q).abs() <= 20), ("window",)),
    "too far": (by_hand(lambda self, s, p: s.masked_fill(distances(s).abs() > 20, -1e9)), ("window",)),
    "both axes": (fused(lambda self, q, p: p.bool()[:, None, :, None] & p.bool()[:, None, None]), ("padding", "bias")),
    "stored": (by_hand(lambda self, s, p: s.masked_fill(stored(self, s) == 0, float("-inf"))), CAUSAL),
    "where": (by_hand(lambda self, s, p: torch.where(stored(self, s).bool(), s, torch.full([], LOWEST))), CAUSAL),
    "subtracted": (by_hand(lambda self, s, p: s - 1e9 * (1 - stored(self, s))), CAUSAL),
    "key slopes": (by_hand(lambda self, s, p: self.slopes * positions(s) + s), PADDING),
    "like the scores": (
        by_hand(lambda self, s, p: torch.where(torch.ones_like(s).tril() > 0, s, s.new_full([], -1e9))),
        CAUSAL,
    ),
    "as the scores": (
        by_hand(lambda self, s, p: s.masked_fill_((p == 0)[:, None, None].expand_as(s), LOWEST)),
        PADDING,
    ),
    "in place": (filled_in_place, BOTH),
    "heads in the batch": (heads_in_the_batch, PADDING),
    "einsum": (by_einsum, PADDING),
}
SQUARE_SPELLINGS = {
    "distance bias": (
        by_hand(lambda self, s, p: (s - self.slopes * distances(s)).masked_fill(distances(s) < 0, LOWEST)),
        ("causal", "bias"),
    ),
    "prefix": (fused(lambda self, q, p: (distances(q) >= 0) | (positions(q) < 5)), ("bias",)),
    "causal and other": (
        fused(lambda self, q, p: (distances(q) >= 0) & ((distances(q) % 3 == 0) | (positions(q) < 5))),
        ("causal", "bias"),
    ),
    "assigned": (fused(lambda self, q, p: assigned(q)), ("bias",)),
    "mild triangle": (fused(lambda self, q, p: ones(q).triu(1) * -3), ("bias",)),
}


def assigned(q):
    mask = ones(q, dtype=torch.bool).tril()
    mask[:, :2] = True
    return mask
