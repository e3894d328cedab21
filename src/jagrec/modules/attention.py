"""A transformer over sequences that lie end to end. Only the attention sees any padding."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from jagrec.jagged import ops
from jagrec.jagged.graphs import is_in_a_graph


class _Block(nn.Module):
    def __init__(self, dim: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, nn.Dropout(dropout)
        self.attention_norm, self.feed_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.project, self.merge = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)
        self.feed = nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))

    def forward(self, tokens: Tensor, places: Tensor, visible: Tensor) -> Tensor:
        batch, width = visible.size(0), visible.size(3)
        projected = self.project(self.attention_norm(tokens))
        padded = projected.new_zeros(batch * width, projected.size(1)).index_copy(
            0, places, projected
        )
        shape = [batch, width, 3, self.heads, tokens.size(1) // self.heads]
        queries, keys, values = padded.view(shape).permute(2, 0, 3, 1, 4).unbind()
        mixed = functional.scaled_dot_product_attention(queries, keys, values, visible)
        mixed = mixed.transpose(1, 2).reshape(batch * width, tokens.size(1)).index_select(0, places)
        tokens = tokens + self.dropout(self.merge(mixed))
        return tokens + self.dropout(self.feed(self.feed_norm(tokens)))


class SequenceEncoder(nn.Module):
    """A transformer encoder whose positions count from the end: the latest token has position 0."""

    def __init__(
        self, dim: int, max_len: int, layers: int, heads: int, dropout: float, is_causal: bool
    ) -> None:
        super().__init__()
        if min(layers, heads) < 1 or dim % heads:
            raise ValueError(f"there cannot be {layers} layers of {heads} heads of {dim} values.")
        self.max_len, self.is_causal = max_len, is_causal
        self.positions = nn.Parameter(torch.empty(max_len, dim))
        self.first_norm, self.last_norm = nn.LayerNorm(dim), nn.LayerNorm(dim)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(_Block(dim, heads, dropout) for _ in range(layers))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.positions, std=0.02)

    def forward(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """[tokens, dim] and [batch] -> [tokens, dim]. No sequence is longer than max_len."""
        width = self.max_len
        if not is_in_a_graph() and lengths.numel() > 0:
            width = max(int(lengths.max()), 1)
        rows = torch.repeat_interleave(lengths, output_size=tokens.size(0))
        ages = lengths[rows] - 1 - ops.positions_in_rows(lengths, tokens.size(0))
        steps = torch.arange(width, device=tokens.device)
        visible = ops.shorter_than(lengths, width)[:, None, None, :]
        if self.is_causal:
            visible = visible & (steps >= steps.unsqueeze(1))
        visible = visible | (steps == steps.unsqueeze(1))  # Or padding would attend to nothing.
        tokens = self.dropout(self.first_norm(tokens + self.positions.index_select(0, ages)))
        places = rows * width + ages
        for block in self.blocks:
            tokens = block(tokens, places, visible)
        return self.last_norm(tokens)
