"""The table of multiple-instance models, each with its training recipe. It imports no torch."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from patchlight.errors import InputError
from patchlight.models.schedule import Schedule
from patchlight.own_code import import_own_code, is_own_code

if TYPE_CHECKING:
    from patchlight.models.base import MILModel
    from patchlight.models.objective import Objective

DEFAULT_MODEL = "conjunctive"
DETECTOR = "lesion-detector"
MEAN_POOLING = "mean-pooling"
BURDEN = "burden"
# With these values of the option `position`, a patch's logits depend on where it is.
POSITION_IN_LOGITS = ("predictor", "both")

# From a study's number of classes and its background class to the options with which a network's
# `prepare` initialises it.
Initialisation = Callable[[int, int], dict[str, Any]]


def at_random(classes: int, background: int) -> dict[str, Any]:
    return {}


def from_each_lesion(classes: int, background: int) -> dict[str, Any]:
    return {"background": background}


def from_a_single_lesion(classes: int, background: int) -> dict[str, Any]:
    if classes == 2 and background == 0:
        return {"witness_start": True}
    return {}


def without_subtyping(classes: int, background: int) -> dict[str, Any]:
    return {"subtyping": False}


# The baselines' papers train on one whole bag at a time, and keep the epoch with the lowest
# validation loss. Only a bag that would not fit in memory is sampled.
_AS_PUBLISHED = Schedule(
    optimiser="Adam",
    bags_per_step=1,
    instances_per_bag=65_536,
    warm_up_bags=1000,
    tolerance=0,
    averaging=0,
)


@dataclass(frozen=True)
class ModelRecord:
    """A kind of model: what it outputs, and how a fold of it is trained.

    Attributes:
        network: Its class, as MODULE:CLASS. A module that begins with a dot is in this package.
        options: The keyword arguments of that class that the kind's name stands for.
        scores_patches_alone: Whether a patch's logits depend on that patch alone. Only then can a
            patch have a probability, and be trained on annotations.
        has_evidence: Whether the patches' evidence adds up to the slide's output.
        takes_position: Whether its patch weights can use position and neighbours.
        pools_by_max: Whether the strongest patch decides.
        needs_background: Whether it trains towards no hot patch in any background slide.
        with_background: The kind that replaces it in a study with a background class.
        initialisation: How it is initialised in a study with a background class.
        members: How many networks a fold has. A single network stops early on the validation
            part. In an ensemble, each holds out a different part of the bags and runs a fixed
            number of epochs.
        blended: When it is averaged with mean pooling.
        schedule: How it is trained, unless the user says otherwise.
        has_epochs: False if it is fitted directly, and so has no schedule and no options.
        needs_classes: Whether it can only be a classifier.
        paper: The name and source of a published baseline.
    """

    network: str
    options: dict[str, Any] = field(default_factory=dict)
    scores_patches_alone: bool = True
    has_evidence: bool = False
    takes_position: bool = False
    pools_by_max: bool = False
    needs_background: bool = False
    with_background: str | None = None
    initialisation: Initialisation = at_random
    members: int = 1
    blended: Literal["never", "always", "with no background"] = "never"
    schedule: Schedule = field(default_factory=Schedule)
    has_epochs: bool = True
    needs_classes: bool = False
    paper: str = ""

    @property
    def trains_on_slides(self) -> bool:
        """Whether it never joins a patient's slides in training. No baseline's paper does."""
        return bool(self.paper)

    def is_blended(self, has_background: bool) -> bool:
        if self.blended == "with no background":
            return not has_background
        return self.blended == "always"

    def runs_hot(self, classes: int, background: int | None) -> bool:
        """Whether normal patches may score over 0.5, because training does not penalise that."""
        if self.needs_background:
            return False
        if self.pools_by_max:
            # With two classes, max pooling assumes that class 0 is the background.
            return classes == 2 and background == 1
        return True


MODELS = {
    DEFAULT_MODEL: ModelRecord(
        ".poolings:Conjunctive",
        has_evidence=True,
        takes_position=True,
        with_background=DETECTOR,
        blended="always",
    ),
    # An ensemble, with no early stopping: the loss on slides does not show whether the patch
    # probabilities have converged.
    DETECTOR: ModelRecord(
        ".detector:LesionDetector",
        has_evidence=True,
        takes_position=True,
        needs_background=True,
        initialisation=from_each_lesion,
        members=3,
        blended="always",
        # A member may see patients of only some hospitals, and a strong weight decay keeps it from
        # learning their stain.
        schedule=Schedule(learning_rate=4e-3, weight_decay=2.5),
    ),
    "conjunctive-sigmoid": ModelRecord(
        ".poolings:Conjunctive", {"gate": "sigmoid"}, has_evidence=True, takes_position=True
    ),
    # Max pooling suits a lesion, but misses a weak signal that is spread over the slide.
    "mivae": ModelRecord(
        ".mivae:MIVAE",
        pools_by_max=True,
        initialisation=from_a_single_lesion,
        blended="with no background",
    ),
    "mivae-instance": ModelRecord(".mivae:MIVAE", {"classifier": "instance"}, pools_by_max=True),
    "mivae-joint": ModelRecord(
        ".mivae:MIVAE", {"classifier": "joint"}, scores_patches_alone=False, pools_by_max=True
    ),
    "attention": ModelRecord(
        ".poolings:Attention", scores_patches_alone=False, takes_position=True
    ),
    "additive": ModelRecord(
        ".poolings:Additive", scores_patches_alone=False, has_evidence=True, takes_position=True
    ),
    "instance-mean": ModelRecord(".poolings:InstanceMean", has_evidence=True),
    "instance-max": ModelRecord(".poolings:InstanceMax", pools_by_max=True),
    "embedding-mean": ModelRecord(
        ".poolings:EmbeddingMean", scores_patches_alone=False, has_evidence=True
    ),
    "embedding-max": ModelRecord(".poolings:EmbeddingMax", scores_patches_alone=False),
    MEAN_POOLING: ModelRecord(".ensemble:MeanPooling", has_evidence=True, has_epochs=False),
    "abmil": ModelRecord(
        ".baselines:ABMIL",
        scores_patches_alone=False,
        schedule=replace(
            _AS_PUBLISHED, epochs=100, patience=20, learning_rate=1e-4, weight_decay=5e-4
        ),
        paper="ABMIL with gated attention (Ilse et al. 2018)",
    ),
    "clam": ModelRecord(
        ".baselines:CLAM",
        scores_patches_alone=False,
        initialisation=without_subtyping,
        schedule=replace(
            _AS_PUBLISHED,
            epochs=200,
            patience=20,
            least_epochs=50,
            learning_rate=2e-4,
            weight_decay=1e-5,
        ),
        needs_classes=True,
        paper="single-branch CLAM (Lu et al. 2021)",
    ),
    "dsmil": ModelRecord(
        ".baselines:DSMIL",
        initialisation=from_each_lesion,
        pools_by_max=True,
        schedule=replace(
            _AS_PUBLISHED, epochs=50, patience=10, learning_rate=1e-4, weight_decay=1e-3
        ),
        paper="DSMIL (Li et al. 2021)",
    ),
    "transmil": ModelRecord(
        ".transmil:TransMIL",
        scores_patches_alone=False,
        schedule=replace(
            _AS_PUBLISHED,
            optimiser="RAdam with Lookahead",
            epochs=200,
            patience=10,
            learning_rate=2e-4,
            weight_decay=1e-5,
        ),
        paper="TransMIL (Shao et al. 2021)",
    ),
}


def find_record(kind: str) -> ModelRecord:
    if is_own_code(kind):
        return ModelRecord(kind)
    if kind not in MODELS:
        near = "".join(f" Did you mean {name}?" for name in get_close_matches(kind, MODELS, n=1))
        raise InputError(f"There is no model '{kind}'.{near} Choose from {', '.join(MODELS)}.")
    return MODELS[kind]


def choose_kind(name: str, options: dict[str, Any], has_background: bool) -> str:
    """The kind of model that a name means in a study. Options that it cannot take are refused."""
    record = find_record(name)
    # A patch cannot be trained as background if its logits depend on its position.
    uses_background = has_background and options.get("position") not in POSITION_IN_LOGITS
    if record.needs_background and not uses_background:
        raise InputError(
            f"The model {name} is for a classification with a background class (--background, or "
            "background= in Python), and a --position of none or weights. Give those, or take the "
            "default model."
        )
    if uses_background and record.with_background:
        return record.with_background
    return name


def describe_kind(name: str, options: dict[str, Any], has_background: bool) -> str:
    """The sentences that tell a user which kind of model the study gets."""
    kind = choose_kind(name, options, has_background)
    record = find_record(kind)
    blend = ", blended with mean pooling" if record.is_blended(has_background) else ""
    paper = f": {record.paper}" if record.paper else ""
    sentences = [f"The model is '{kind}'{blend}{paper}."]
    if record.has_evidence:
        sentences.append("Its patches' evidence adds up to the slide's output.")
    if not record.scores_patches_alone or options.get("position") in POSITION_IN_LOGITS:
        sentences.append("It scores no patch alone, so its maps show attention.")
    return " ".join(sentences)


def network_class(kind: str) -> type:
    """Import the class of a kind of model, or the user's own class that MODULE:CLASS names."""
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

    @property
    def schedule(self) -> Schedule:
        """The recipe with which the model of this name is trained by default."""
        return find_record(self.name).schedule

    def build(self, objective: "Objective | None" = None) -> "MILModel":
        """An untrained model, by default a classifier."""
        network, options = self._class_and_options()
        try:
            model = network(tuple(self.instance_shape), self.classes, **options)
        except TypeError as error:
            raise InputError(f"The options do not suit '{self.name}': {error}.") from error
        if objective is not None:
            model.objective = objective
        return model

    def resolved_options(self) -> dict[str, Any]:
        """The options with every default, so that a stored model outlives a change of defaults."""
        network, options = self._class_and_options()
        defaults = {}
        for base in reversed(network.__mro__):
            if not base.__module__.startswith(__package__):
                continue
            for name, parameter in inspect.signature(base).parameters.items():
                if parameter.default is not parameter.empty:
                    defaults[name] = parameter.default
        return defaults | options

    def _class_and_options(self) -> tuple[type, dict[str, Any]]:
        kind = self.name
        replacement = find_record(kind).with_background
        if replacement and "background" in self.options:
            kind = replacement
        return network_class(kind), find_record(kind).options | self.options


def in_study(spec: ModelSpec, background: int | None) -> ModelSpec:
    """The spec as a study trains it: named by its kind, with the options that initialise it."""
    if background is not None and (
        isinstance(background, bool | float) or background not in range(spec.classes)
    ):
        raise InputError(f"background is {background!r}. Give a class number under {spec.classes}.")
    if "background" in spec.options and spec.options["background"] != background:
        raise InputError("Give the background as background=, and not among the model's options.")
    kind = choose_kind(spec.name, spec.options, background is not None)
    options = {}
    if background is not None:
        options = find_record(kind).initialisation(spec.classes, background)
    return replace(spec, name=kind, options=options | spec.options)
