"""The table of multiple-instance models. It imports no torch, so names can be checked at once."""

import inspect
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from patchlight.errors import InputError
from patchlight.models.own_code import import_own_code, is_own_code

if TYPE_CHECKING:
    from patchlight.models.base import MILModel
    from patchlight.models.objective import Objective

DEFAULT_MODEL = "conjunctive"
# A name, its class, and the options that the name stands for.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "conjunctive": ("poolings.Conjunctive", {}),
    "conjunctive-sigmoid": ("poolings.Conjunctive", {"gate": "sigmoid"}),
    "mivae": ("mivae.MIVAE", {}),
    "mivae-instance": ("mivae.MIVAE", {"classifier": "instance"}),
    "mivae-joint": ("mivae.MIVAE", {"classifier": "joint"}),
    "attention": ("poolings.Attention", {}),
    "additive": ("poolings.Additive", {}),
    "instance-mean": ("poolings.InstanceMean", {}),
    "instance-max": ("poolings.InstanceMax", {}),
    "embedding-mean": ("poolings.EmbeddingMean", {}),
    "embedding-max": ("poolings.EmbeddingMax", {}),
}
# What the default model is when its options name a background class.
_WITH_BACKGROUND = "detector.LesionDetector"
WEIGHTED_MODELS = ("conjunctive", "conjunctive-sigmoid", "attention", "additive")
# These mix patches before their classifier, so a patch has no class of its own to be held to.
MIXING_MODELS = ("attention", "additive", "embedding-mean", "embedding-max", "mivae-joint")
MAX_POOLING_MODELS = ("mivae", "mivae-instance", "instance-max")


def import_model(name: str) -> type:
    """The class that MODULE:CLASS names."""
    from patchlight.models.base import MILModel

    kind = import_own_code("--model", name)
    if not (inspect.isclass(kind) and issubclass(kind, MILModel)):
        raise InputError(f"--model {name} is no subclass of patchlight.models.MILModel.")
    return kind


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
        kind, options = self._find()
        try:
            model = kind(tuple(self.instance_shape), self.classes, **options)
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
        if is_own_code(self.name):
            return import_model(self.name), self.options
        if self.name not in MODELS:
            raise InputError(f"There is no model '{self.name}'. Choose from {', '.join(MODELS)}.")
        home, options = MODELS[self.name]
        if self.name == DEFAULT_MODEL and "background" in self.options:
            home = _WITH_BACKGROUND
        module, _, name = home.partition(".")
        return getattr(import_module(f"{__package__}.{module}"), name), options | self.options
