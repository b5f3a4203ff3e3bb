"""The published baselines ABMIL, CLAM and DSMIL, written from their papers.

Each takes feature vectors, and has as many outputs as its task needs. `transmil.py` has the fourth.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchlight.errors import InputError
from patchlight.models.bags import Bag, Batch, to_device
from patchlight.models.base import MILModel, Output, feature_count, masked_softmax
from patchlight.models.mean_pooling import view_means
from patchlight.models.objective import CrossEntropy
from patchlight.models.poolings import Dropout

# CLAM's loss is this share of the loss on the bag, and the rest of the loss on its instances.
CLAM_BAG_SHARE = 0.7
# CLAM trains on this many of a bag's most attended instances, and as many of the least attended.
CLAM_INSTANCES = 8
DSMIL_QUERY_SIZE = 128


class GatedAttention(nn.Module):
    """Ilse et al.'s gated attention, from (B, N, width) to (B, N) logits."""

    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.value = nn.Linear(width, hidden)
        self.gate = nn.Linear(width, hidden)
        self.score = nn.Linear(hidden, 1, bias=False)
        self.dropout = Dropout(dropout)

    def forward(self, embedded: Tensor) -> Tensor:
        value = self.dropout(self.value(embedded).tanh())
        gate = self.dropout(self.gate(embedded).sigmoid())
        return self.score(value * gate).squeeze(-1)


class ABMIL(MILModel):
    """Attention-based MIL with gated attention (Ilse et al., ICML 2018).

    Args:
        width: The size of an instance's embedding. The attention's hidden layer is a quarter of it.
        dropout: On the embeddings.
    """

    def __init__(
        self, instance_shape: tuple[int, ...], classes: int, width: int = 512, dropout: float = 0.25
    ) -> None:
        super().__init__(instance_shape)
        self.project = nn.Linear(feature_count(instance_shape), width)
        self.dropout = Dropout(dropout)
        self.attention = self.new_attention(width, dropout)
        self.classifier = nn.Linear(width, classes)

    @staticmethod
    def new_attention(width: int, dropout: float) -> GatedAttention:
        return GatedAttention(width, width // 4, dropout=0.0)

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        return self.dropout(self.project(self.standardise(instances)).relu())

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        attention_logits = self.attention(embedded)
        weights = masked_softmax(attention_logits, mask)
        pooled = (weights[:, None] @ embedded).squeeze(1)
        bag_logits = self.objective.centre(self.classifier(pooled))
        return Output(bag_logits, weights=weights, attention_logits=attention_logits)


class CLAM(ABMIL):
    """Single-branch CLAM (Lu et al., Nature Biomedical Engineering 2021).

    It is ABMIL with a second loss. Each class has a classifier of instances, which learns that the
    most attended instances of that class's bags are evidence for it, and the least attended not.

    Args:
        width: The size of an instance's embedding. The attention's hidden layer is half of it.
        dropout: On the embeddings, and inside the attention.
        subtyping: Whether the classes exclude each other. A bag's most attended instances are then
            also taught to be no evidence for the other classes.
    """

    def __init__(
        self,
        instance_shape: tuple[int, ...],
        classes: int,
        width: int = 512,
        dropout: float = 0.25,
        subtyping: bool = True,
    ) -> None:
        super().__init__(instance_shape, classes, width, dropout)
        self.subtyping = subtyping
        self.instance_classifiers = nn.Linear(width, 2 * classes)

    @staticmethod
    def new_attention(width: int, dropout: float) -> GatedAttention:
        return GatedAttention(width, width // 2, dropout)

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        if not isinstance(self.objective, CrossEntropy):
            raise InputError("CLAM's loss on instances needs classes. Use abmil for this target.")
        embedded = self.embed(batch.instances, batch.mask)
        output = self.pool(embedded, batch.mask, batch.positions)
        assert output.attention_logits is not None
        bag_loss = self.objective.losses(output.bag_logits, labels)
        instance_loss = self.instance_loss(embedded, output.attention_logits, batch.mask, labels)
        return CLAM_BAG_SHARE * bag_loss + (1 - CLAM_BAG_SHARE) * instance_loss

    def instance_loss(
        self, embedded: Tensor, attention: Tensor, mask: Tensor, labels: Tensor
    ) -> Tensor:
        """Each bag's loss on its most and least attended instances, (B,)."""
        # A small bag gives fewer instances, so that none is among both the most and the least.
        counts = (mask.sum(dim=1) // 2).clamp(1, CLAM_INSTANCES)
        most_attended = self._margins_of_top(embedded, attention, mask)
        least_attended = self._margins_of_top(embedded, -attention, mask)
        is_counted = torch.arange(most_attended.shape[1], device=mask.device) < counts[:, None]
        shares = (is_counted / counts[:, None])[..., None]

        def mean_loss(margins: Tensor) -> Tensor:
            """The smooth top-1 SVM loss, (B, classes). For two classes it is a softplus."""
            return (shares * functional.softplus(1 - margins)).sum(dim=1)

        in_class = (mean_loss(most_attended) + mean_loss(-least_attended)) / 2
        is_own_class = functional.one_hot(labels, in_class.shape[1]).bool()
        if not self.subtyping:
            return (in_class * is_own_class).sum(dim=1)
        return torch.where(is_own_class, in_class, mean_loss(-most_attended)).mean(dim=1)

    def _margins_of_top(self, embedded: Tensor, scores: Tensor, mask: Tensor) -> Tensor:
        """For the instances with the highest scores, each classifier's margin for "evidence"."""
        ranked = scores.masked_fill(~mask, -torch.inf).topk(min(CLAM_INSTANCES, mask.shape[1]))
        chosen = embedded.take_along_dim(ranked.indices[..., None], dim=1)
        against, in_favour = self.instance_classifiers(chosen).unflatten(-1, (-1, 2)).unbind(-1)
        return in_favour - against


class DSMIL(MILModel):
    """Dual-stream MIL (Li et al., CVPR 2021).

    The first stream classifies each instance alone, and takes each output's highest instance. The
    second attends to the instances that resemble that critical instance. The two are averaged.

    Args:
        width: The size of an instance's embedding. The paper's streams read the features
            themselves, and find lesions less well than they do after this layer.
        dropout: On the embeddings.
        background: The class, if any, whose bags hold no lesion. It has no critical instance.
    """

    independent_instances = True

    def __init__(
        self,
        instance_shape: tuple[int, ...],
        classes: int,
        width: int = 128,
        dropout: float = 0.0,
        background: int | None = None,
    ) -> None:
        super().__init__(instance_shape)
        self.project = nn.Linear(feature_count(instance_shape), width)
        self.dropout = Dropout(dropout)
        self.instance_classifier = nn.Linear(width, classes)
        self.query = nn.Linear(width, DSMIL_QUERY_SIZE)
        self._attended = [output for output in range(classes) if output != background]
        self.bag_classifier = nn.Linear(len(self._attended) * width, classes)

    def prepare(self, bags: Sequence[Bag], labels: Tensor, rng: np.random.Generator) -> None:
        """Point the instance classifier the way in which the bags' mean features differ.

        A max trains only the highest instance. If a random classifier ranks the lesion lowest, it
        stays there, and the second stream then gets the bag right over a useless heatmap.
        """
        outputs = torch.zeros(len(bags), self.instance_classifier.out_features, requires_grad=True)
        loss = self.objective.losses(outputs, labels) @ self.objective.weights(labels)
        (gradients,) = torch.autograd.grad(loss, outputs)
        means = np.array([view_means(bag)[0] for bag in bags], np.float32)
        with torch.no_grad():
            scaled = self.standardise(to_device(torch.from_numpy(means), self.device))
            embedded = self.project(scaled).relu()
            descent = -to_device(gradients, self.device).T @ (embedded - embedded.mean(dim=0))
            weight = self.instance_classifier.weight
            weight.copy_(functional.normalize(descent) * weight.norm(dim=1, keepdim=True))

    def embed(self, instances: Tensor, mask: Tensor) -> Tensor:
        return self.dropout(self.project(self.standardise(instances)).relu())

    def pool(self, embedded: Tensor, mask: Tensor, positions: Tensor | None) -> Output:
        instance_logits, of_max, of_attention = self._streams(embedded, mask)
        return Output((of_max + of_attention) / 2, instance_logits)

    def loss(self, batch: Batch, labels: Tensor) -> Tensor:
        _, of_max, of_attention = self._streams(self.embed(batch.instances, batch.mask), batch.mask)
        losses = self.objective.losses
        return (losses(of_max, labels) + losses(of_attention, labels)) / 2

    def _streams(self, embedded: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The instances' logits, and the bag's logits from each of the two streams."""
        instance_logits = self.objective.centre(self.instance_classifier(embedded))
        of_max = self.objective.strongest(instance_logits, mask)

        of_real = instance_logits.masked_fill(~mask[..., None], -torch.inf)
        critical = of_real.argmax(dim=1)[:, self._attended]
        queries = self.query(embedded)
        critical_queries = queries.take_along_dim(critical[..., None], dim=1)
        likeness = critical_queries @ queries.mT / DSMIL_QUERY_SIZE**0.5
        pooled = masked_softmax(likeness, mask[:, None]) @ embedded
        of_attention = self.objective.centre(self.bag_classifier(pooled.flatten(1)))
        return instance_logits, of_max, of_attention
