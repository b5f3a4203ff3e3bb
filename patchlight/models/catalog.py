"""The table of multiple-instance models, and their training schedule. It imports no torch."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from patchlight.errors import InputError
from patchlight.own_code import import_own_code, is_own_code

if TYPE_CHECKING:
    from patchlight.models.base import MILModel
    from patchlight.models.objective import Objective

DEFAULT_MODEL, DETECTOR, BURDEN = "conjunctive", "lesion-detector", "burden"

Start = Callable[[int, int], dict[str, Any]]
"""From a study's number of classes and its background, to the options for a network's `prepare`."""


def at_random(classes: int, background: int) -> dict[str, Any]:
    return {}


def from_each_lesion(classes: int, background: int) -> dict[str, Any]:
    return {"background": background}


def from_a_lone_lesion(classes: int, background: int) -> dict[str, Any]:
    return {"witness_start": True} if (classes, background) == (2, 0) else {}


@dataclass(frozen=True)
class ModelRecord:
    """A kind of model: what it can give, and how a fold of it is trained.

    Attributes:
        network: Its class, as MODULE:CLASS. A module that begins with a dot is in this package.
        options: The keywords of that class that the name stands for.
        scores_patches_alone: Whether a patch has logits of its own. Only then can it have a
            probability, and be marked.
        has_evidence: Whether the patches' evidence adds up to the slide's output.
        has_weights: Whether it learns weights, which position and neighbours may move.
        pools_by_max: Whether the strongest patch decides.
        needs_background: Whether it trains every patch of a background slide as background.
        with_background: The kind that takes its place in a study with a background.
        start: How it starts in such a study.
        members: How many networks a fold has. One network stops early, as the validation part
            says. Of several, each leaves out another part of all the bags, and runs to the end.
        blended: When it is averaged with mean pooling.
    """

    network: str
    options: dict[str, Any] = field(default_factory=dict)
    scores_patches_alone: bool = True
    has_evidence: bool = False
    has_weights: bool = False
    pools_by_max: bool = False
    needs_background: bool = False
    with_background: str | None = None
    start: Start = at_random
    members: int = 1
    blended: Literal["never", "always", "with no background"] = "never"

    def is_blended(self, has_background: bool) -> bool:
        return self.blended == "always" or (self.blended != "never" and not has_background)

    def runs_hot(self, classes: int, background: int | None) -> bool:
        """Whether nothing in its training holds the patches of background slides under 0.5."""
        # Of two classes, a max takes the first for the background.
        return not (
            self.needs_background or (self.pools_by_max and (classes, background) != (2, 1))
        )


_summing = partial(ModelRecord, has_evidence=True, has_weights=True)
_mixing = partial(ModelRecord, scores_patches_alone=False)
MODELS = {
    DEFAULT_MODEL: _summing(".poolings:Conjunctive", with_background=DETECTOR, blended="always"),
    # The loss on slides says nothing of the patches, which need every epoch to settle.
    DETECTOR: _summing(
        ".detector:LesionDetector",
        needs_background=True,
        start=from_each_lesion,
        members=3,
        blended="always",
    ),
    "conjunctive-sigmoid": _summing(".poolings:Conjunctive", {"gate": "sigmoid"}),
    # A max suits a lesion, and misses faint signs that are all over a slide.
    "mivae": ModelRecord(
        ".mivae:MIVAE", pools_by_max=True, start=from_a_lone_lesion, blended="with no background"
    ),
    "mivae-instance": ModelRecord(".mivae:MIVAE", {"classifier": "instance"}, pools_by_max=True),
    "mivae-joint": _mixing(".mivae:MIVAE", {"classifier": "joint"}, pools_by_max=True),
    "attention": _mixing(".poolings:Attention", has_weights=True),
    "additive": _summing(".poolings:Additive", scores_patches_alone=False),
    "instance-mean": ModelRecord(".poolings:InstanceMean", has_evidence=True),
    "instance-max": ModelRecord(".poolings:InstanceMax", pools_by_max=True),
    "embedding-mean": _mixing(".poolings:EmbeddingMean", has_evidence=True),
    "embedding-max": _mixing(".poolings:EmbeddingMax"),
}


def find_record(kind: str) -> ModelRecord:
    if is_own_code(kind):
        return ModelRecord(kind)
    if kind not in MODELS:
        raise InputError(f"There is no model '{kind}'. Choose from {', '.join(MODELS)}.")
    return MODELS[kind]


def choose_kind(name: str, options: dict[str, Any], has_background: bool) -> str:
    """The kind of model that a name means in a study. Options that it cannot take are refused."""
    record = find_record(name)
    # A patch whose logits depend on its place cannot be held to the background.
    has_background &= options.get("position") not in ("predictor", "both")
    if record.needs_background and not has_background:
        raise InputError(
            f"The model {name} is for a classification with a background class (--background, or "
            "background= in Python), and a --position of none or weights. Give those, or take the "
            "default model."
        )
    return record.with_background if has_background and record.with_background else name


def describe_kind(name: str, options: dict[str, Any], has_background: bool) -> str:
    record = find_record(kind := choose_kind(name, options, has_background))
    blend = ", blended with mean pooling" if record.is_blended(has_background) else ""
    evidence = (
        " Its patches' evidence adds up to the slide's output." if record.has_evidence else ""
    )
    is_mixing = not record.scores_patches_alone or options.get("position") in ("predictor", "both")
    maps = " It scores no patch alone, so its maps show attention." if is_mixing else ""
    return f"The model is '{kind}'{blend}.{evidence}{maps}"


def network_class(kind: str) -> type:
    from patchlight.models.base import MILModel

    if not is_own_code(kind):
        module, _, name = find_record(kind).network.partition(":")
        return getattr(import_module(module, __package__), name)
    network = import_own_code("--model", kind)
    if not (inspect.isclass(network) and issubclass(network, MILModel)):
        raise InputError(f"--model {kind} is no subclass of patchlight.models.MILModel.")
    return network


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build a model, as JSON values.

    Attributes:
        name: As for `--model`.
        instance_shape: (features,), (channels,) for a step of a series, or (colours, h, w).
        classes: How many outputs. Of two classes, class 0 is the negative one.
        options: Keyword arguments of the model's class.
    """

    name: str
    instance_shape: tuple[int, ...]
    classes: int
    options: dict[str, Any] = field(default_factory=dict)

    def build(self, objective: "Objective | None" = None) -> "MILModel":
        """An untrained model, by default a classifier."""
        network, options = self._find()
        try:
            model = network(tuple(self.instance_shape), self.classes, **options)
        except TypeError as error:
            raise InputError(f"The options do not suit '{self.name}': {error}.") from error
        model.objective = objective or model.objective
        return model

    def resolved_options(self) -> dict[str, Any]:
        """The options with every default, so that a stored model outlives a change of defaults."""
        model, options = self._find()
        defaults = {
            name: parameter.default
            for base in reversed(model.__mro__)
            if base.__module__.startswith(__package__)
            for name, parameter in inspect.signature(base).parameters.items()
            if parameter.default is not parameter.empty
        }
        return defaults | options

    def _find(self) -> tuple[type, dict[str, Any]]:
        is_variant = "background" in self.options
        kind = (is_variant and find_record(self.name).with_background) or self.name
        return network_class(kind), find_record(kind).options | self.options


def in_study(spec: ModelSpec, background: int | None) -> ModelSpec:
    """The spec under the name of its kind, with the options that start it in this study."""
    if background is not None and (
        isinstance(background, bool | float) or background not in range(spec.classes)
    ):
        raise InputError(f"background is {background!r}. Give a class number under {spec.classes}.")
    if spec.options.get("background", background) != background:
        raise InputError("Give the background as background=, and not among the model's options.")
    kind = choose_kind(spec.name, spec.options, background is not None)
    start = {} if background is None else find_record(kind).start(spec.classes, background)
    return replace(spec, name=kind, options=start | spec.options)


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How to train.

    Attributes:
        epochs: The most passes over the bags.
        patience: Stop after this many epochs in a row with a clearly worse validation loss.
        learning_rate: Of AdamW.
        weight_decay: Of AdamW.
        anneal: Whether the learning rate falls to zero over the epochs, along a cosine.
        bags_per_step: Bags whose gradients make one step. By default a sixteenth of them, from 2
            to 32, so that an epoch is about as many steps in any cohort.
        instances_per_bag: A step sees a fresh sample of at most this many instances of a bag.
        instance_dropout: The share of each bag that a step leaves out, whatever its size. By
            default, what suits the model.
        averaging: How much of the running average of the weights a step keeps. 0 turns it off.
    """

    epochs: int = 25
    patience: int = 5
    learning_rate: float = 1e-3
    weight_decay: float = 1.0
    anneal: bool = False
    bags_per_step: int | None = None
    instances_per_bag: int = 4096
    instance_dropout: float | None = None
    averaging: float = 0.98

    def __post_init__(self) -> None:
        if min(self.epochs, self.patience, self.instances_per_bag, self.step_size(1)) < 1:
            raise InputError("A schedule's counts must be at least 1.")
        if not (0 <= (self.instance_dropout or 0) < 1 and 0 <= self.averaging < 1):
            raise InputError("instance_dropout and averaging must be at least 0 and below 1.")

    def step_size(self, bags: int, least: int = 2) -> int:
        return min(max(bags // 16, least), 32) if self.bags_per_step is None else self.bags_per_step

    def rate_at(self, epoch: int) -> float:
        """The learning rate in an epoch, counting from 1."""
        fall = (1 + math.cos(math.pi * (epoch - 1) / self.epochs)) / 2
        return self.learning_rate * (fall if self.anneal else 1)
