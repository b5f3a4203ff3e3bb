"""How features were made: the recipe that a folder shares, and each slide's own inputs."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Literal

from patchlight.encoding.catalog import EncoderIdentity
from patchlight.errors import InputError
from patchlight.own_code import is_own_code
from patchlight.store.records import Record


class SlideRecipe(Record):
    """A slide encoder. Its hashes identify it, and `revision` is the commit that had them."""

    name: str
    revision: str
    weights_sha256: str
    code_sha256: str
    dimensions: int

    def __str__(self) -> str:
        hashes = f"weights {self.weights_sha256[:12] or 'none'}, code {self.code_sha256[:12]}"
        if self.revision:
            return f"{self.name} (revision {self.revision}, {hashes})"
        return f"{self.name} ({hashes})"


class Recipe(Record):
    """The encoder and preprocessing. Features are comparable only if their recipes are equal.

    `dimensions` is the length of a patch's feature vector, even with a slide encoder.
    """

    encoder: str
    weights_sha256: str
    pooling: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    dimensions: int
    mpp: float
    patch_size: int
    colour: str
    stain: str = "none"
    # The floating-point types agree so closely that they count as one.
    precision: Literal["floating-point", "int8"] = "floating-point"
    slide_encoder: SlideRecipe | None = None

    @property
    def identity(self) -> EncoderIdentity:
        return EncoderIdentity(
            **{field.name: getattr(self, field.name) for field in fields(EncoderIdentity)}
        )

    def settings(self) -> dict[str, Any]:
        """The settings that ask for this recipe."""
        asked = self.model_dump(include={"encoder", "mpp", "patch_size", "colour", "stain"})
        asked["slide_encoder"] = self.slide_encoder.name if self.slide_encoder else None
        if self.precision == "int8":
            asked["precision"] = "int8"
        return asked


class Origin(Record):
    """What is known of where features came from. Only patchlight's features have a recipe.

    `vectors` says whether a file has a vector for each patch, or one for the whole slide.
    """

    dimensions: int
    recipe: Recipe | None = None
    encoder: str | None = None
    side_um: float | None = None
    magnification: float | None = None
    patch_size: int | None = None
    vectors: Literal["for each patch", "for each slide"] = "for each patch"

    @classmethod
    def of(cls, recipe: Recipe) -> "Origin":
        if recipe.slide_encoder is None:
            return cls(dimensions=recipe.dimensions, recipe=recipe, encoder=recipe.encoder)
        return cls(
            dimensions=recipe.slide_encoder.dimensions,
            recipe=recipe,
            encoder=recipe.encoder,
            vectors="for each slide",
        )

    def stated(self) -> dict[str, Any]:
        """What can be compared with another tool's features."""
        facts = self.model_dump(exclude={"recipe"}, exclude_none=True)
        if self.recipe is None:
            return facts
        mpp = self.recipe.mpp
        size = self.recipe.patch_size
        return facts | {"patch_size": size, "magnification": 10 / mpp, "side_um": size * mpp}


class TissueChoice(Record):
    """Settings that change which patches a slide has, but not what a patch's features mean."""

    overlap: float
    min_tissue: float
    keep_ink: bool


class SlideInputs(Record):
    """All that decides a slide's patches. If any of it changes, the slide is stale."""

    fingerprint: str
    given_mpp: float | None
    fallback_mpp: float | None
    mpp: float
    patch_size: int
    tissue: TissueChoice
    roi_sha256: str | None
    mask_sha256: str | None = None

    def still_hold(self, now: "SlideInputs") -> bool:
        """Whether these are still the slide's inputs. `fallback_mpp` counts if it was used."""
        if (self.fallback_mpp is None) != (now.fallback_mpp is None):
            now = now.model_copy(update={"fallback_mpp": self.fallback_mpp})
        return self == now


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """A phrase for each field of `new` that is not as in `old`."""
    return [
        f"{name} is {old.get(name)}, not {value}"
        for name, value in new.items()
        if old.get(name) != value
    ]


def require_recipe(recipe: Recipe, asked: Recipe, holder: str, remedy: str) -> None:
    """Raise InputError if `asked` differs from `recipe`, which `holder` has, naming each change."""
    compared = asked.model_dump()
    if recipe.weights_sha256 == asked.weights_sha256 and recipe.pooling == asked.pooling:
        # The weights identify an encoder, so its name does not matter.
        del compared["encoder"]
    elif recipe.encoder != asked.encoder:
        # The weights, statistics and width follow from the encoder. Listing them would hide it.
        compared = asked.settings()
    del compared["slide_encoder"]
    changed = differences(recipe.model_dump(), compared)
    if _identity(recipe.slide_encoder) != _identity(asked.slide_encoder):
        changed.append(
            f"slide encoder is {recipe.slide_encoder or 'none'}, "
            f"not {asked.slide_encoder or 'none'}"
        )
    if changed:
        raise InputError(f"{holder} has another recipe: its {'; its '.join(changed)}. {remedy}")


def _identity(encoder: SlideRecipe | None) -> tuple[str, ...]:
    """A slide encoder's hashes and, since a user's module may hold several, its function's name."""
    if encoder is None:
        return ()
    function = encoder.name.partition(":")[2] if is_own_code(encoder.name) else ""
    return encoder.weights_sha256, encoder.code_sha256, function


def require_origin(origin: Origin, asked: Origin, holder: str, remedy: str) -> None:
    """Raise InputError if the features differ. Without two recipes, compare what both state."""
    if origin.recipe and asked.recipe:
        require_recipe(origin.recipe, asked.recipe, holder, remedy)
        return
    stated = origin.stated()
    compared = {name: value for name, value in asked.stated().items() if name in stated}
    changed = differences(stated, compared)
    if changed:
        raise InputError(f"{holder} has other features: its {'; its '.join(changed)}. {remedy}")
