"""TransMIL (Shao et al., NeurIPS 2021), written from its paper.

A class token and the instances go through two layers of self-attention. Between the layers, the
instances are laid out in a square in their stored order, and convolved to encode their position.
"""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from patchlight.models.base import MILModel, Output, feature_count
from patchlight.models.poolings import Dropout

HEADS = 8
INVERSE_ITERATIONS = 6
# The length of the convolution over the values, which Nyströmformer adds to the attention.
VALUE_KERNEL = 33
POSITION_KERNELS = (7, 5, 3)


class TransMIL(MILModel):
    """The heatmap is the class token's attention in the last layer, averaged over the heads.

    Args:
        width: The size of a token. There are half as many landmarks.
        dropout: On each attention layer's output.
    """

    def __init__(
        self, instance_shape: tuple[int, ...], classes: int, width: int = 512, dropout: float = 0.1
    ) -> None:
        super().__init__(instance_shape)
        self.project = nn.Linear(feature_count(instance_shape), width)
        self.class_token = nn.Parameter(torch.randn(1, width))
        self.first = NystromLayer(width, dropout)
        self.position = PositionEncoding(width)
        self.last = NystromLayer(width, dropout)
        self.norm = nn.LayerNorm(width)
        self.classifier = nn.Linear(width, classes)

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        return self.project(self.standardise(instances)).relu()

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        # Each bag goes through alone, because its square and its landmarks depend on its length.
        bag_logits = []
        head_logits = embedded.new_full((len(mask), self.last.heads, mask.shape[1]), -torch.inf)
        for row, length in enumerate(mask.sum(dim=1).tolist()):
            logits, attention = self._of_bag(embedded[row, :length])
            bag_logits.append(logits)
            head_logits[row, :, :length] = attention
        return Output(
            self.objective.centre(torch.stack(bag_logits)),
            weights=head_logits.softmax(dim=-1).mean(dim=1),
            attention_logits=head_logits.mean(dim=1).masked_fill(~mask, 0),
        )

    def _of_bag(self, embedded: Tensor) -> tuple[Tensor, Tensor]:
        """A bag's logits, and the (heads, N) logits of the class token's attention."""
        length = len(embedded)
        side = math.ceil(math.sqrt(length))
        # The first instances are repeated to fill the square.
        tokens = torch.cat([self.class_token, embedded, embedded[: side**2 - length]])
        tokens, _ = self.first(tokens)
        tokens = torch.cat([tokens[:1], self.position(tokens[1:], side)])
        # Only the class token is classified, so the last layer need not compute the others.
        class_token, attention = self.last(tokens, outputs=1)
        return self.classifier(self.norm(class_token[0])), attention[:, 1 : length + 1]


class PositionEncoding(nn.Module):
    """The paper's PPEG: convolutions of three sizes, each on one channel at a time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            nn.Conv2d(width, width, size, padding="same", groups=width) for size in POSITION_KERNELS
        )

    def forward(self, tokens: Tensor, side: int) -> Tensor:
        # Convolutions are linear, so the sum of the kernels gives the sum of their results.
        largest = max(POSITION_KERNELS)
        kernel = tokens.new_zeros(())
        bias = tokens.new_zeros(())
        for convolution in cast(list[nn.Conv2d], self.convolutions):
            margin = (largest - convolution.kernel_size[0]) // 2
            kernel = kernel + functional.pad(convolution.weight, (margin, margin, margin, margin))
            bias = bias + cast(Tensor, convolution.bias)
        square = tokens.view(1, side, side, -1).permute(0, 3, 1, 2)
        convolved = functional.conv2d(square, kernel, bias, padding="same", groups=len(kernel))
        return tokens + convolved.permute(0, 2, 3, 1).reshape(tokens.shape)


class NystromLayer(nn.Module):
    """Self-attention with a skip connection, approximated through landmarks (Xiong et al. 2021).

    With no more tokens than landmarks, there is nothing to approximate, and attention is exact.
    """

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.heads = math.gcd(HEADS, width)
        self.landmarks = width // 2
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.value_convolution = nn.Conv2d(
            self.heads, self.heads, (VALUE_KERNEL, 1), groups=self.heads, bias=False
        )
        self.output = nn.Linear(width, width)
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor, outputs: int | None = None) -> tuple[Tensor, Tensor]:
        """The first `outputs` of the (N, width) tokens, and the first one's attention logits."""
        normed = self.norm(tokens)
        queries = self._queries(normed[:outputs])
        keys = self._by_head(self.key(normed))
        values = self._by_head(self.value(normed))
        if len(tokens) <= self.landmarks:
            attended = (queries @ keys.mT).softmax(dim=-1) @ values
        else:
            attended = self._through_landmarks(normed, queries, keys, values)
        attended = attended + self._convolved(values, attended.shape[1])
        update = self.dropout(self.output(attended.transpose(0, 1).flatten(1)))
        first_logits = (queries[:, :1] @ keys.mT)[:, 0].detach()
        return tokens[:outputs] + update, first_logits

    def _queries(self, normed: Tensor) -> Tensor:
        queries = self._by_head(self.query(normed))
        return queries / queries.shape[-1] ** 0.5

    def _by_head(self, tokens: Tensor) -> Tensor:
        """From (N, width) to (heads, N, width / heads)."""
        return tokens.unflatten(1, (self.heads, -1)).transpose(0, 1)

    def _through_landmarks(
        self, normed: Tensor, queries: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """A landmark is the mean of a run of tokens. Zeros in front make the runs equally long."""
        in_front = (0, 0, -len(normed) % self.landmarks, 0)
        means = functional.pad(normed, in_front).unflatten(0, (self.landmarks, -1)).mean(dim=1)
        landmark_queries = self._queries(means)
        landmark_keys = self._by_head(self.key(means))
        keys = functional.pad(keys, in_front)
        values = functional.pad(values, in_front)
        of_landmarks = _attention(landmark_queries, keys, values)
        between_landmarks = (landmark_queries @ landmark_keys.mT).softmax(dim=-1)
        return _attention(queries, landmark_keys, _pseudo_inverse(between_landmarks) @ of_landmarks)

    def _convolved(self, values: Tensor, outputs: int) -> Tensor:
        """The first `outputs` rows of the values, convolved along the tokens."""
        reach = VALUE_KERNEL // 2
        needed = functional.pad(values[:, : outputs + reach], (0, 0, reach, reach))
        return self.value_convolution(needed)[:, :outputs]


def _attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """softmax(queries × keys) × values for each head. The queries are already scaled."""
    batch = (queries[None], keys[None], values[None])
    return functional.scaled_dot_product_attention(*batch, scale=1.0)[0]


def _pseudo_inverse(matrices: Tensor) -> Tensor:
    """Razavi et al.'s iteration towards the Moore-Penrose inverse, of matrices of probabilities."""
    identity = torch.eye(matrices.shape[-1], device=matrices.device)
    inverse = matrices.mT / matrices.sum(dim=-2).max()
    for _ in range(INVERSE_ITERATIONS):
        product = matrices @ inverse
        series = 13 * identity - product @ (15 * identity - product @ (7 * identity - product))
        inverse = inverse @ series / 4
    return inverse
