"""What models and encoders are called away from the machine on which they were made."""

import re

from patchlight.encoding.catalog import HUB_PREFIX, preset_named_by, split_local
from patchlight.store.model_info import ModelInfo
from patchlight.store.recipe import Origin

# The hub's cache makes a path of the revision, so no part of that may begin with a dot.
HUB_ADDRESS = re.compile(
    rf"{HUB_PREFIX}(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?"
)
# The name of an encoder that was known only by the path of its weights.
UNPUBLISHED = "unpublished"


def published_name(encoder: str) -> str:
    """An encoder's name, with no path in it."""
    if encoder.startswith(HUB_PREFIX):
        return encoder if HUB_ADDRESS.fullmatch(encoder) else UNPUBLISHED
    name, path = split_local(encoder)
    if path is None:
        return encoder
    preset = preset_named_by(encoder)
    if preset:
        return preset.name
    # The NAME of NAME=PATH may itself look like a file of weights.
    return published_name(name) if name else UNPUBLISHED


def with_published_names(info: ModelInfo) -> ModelInfo:
    """The description with no path in its recipe.

    The recipe keeps the encoders' hashes, so weights that differ from the author's are refused.
    """
    recipe = info.origin.recipe
    if recipe is None:
        return info
    names: dict[str, object] = {"encoder": published_name(recipe.encoder)}
    if recipe.slide_encoder:
        name, _, _folder = recipe.slide_encoder.name.partition("=")
        names["slide_encoder"] = recipe.slide_encoder.model_copy(update={"name": name})
    return info.model_copy(update={"origin": Origin.of(recipe.model_copy(update=names))})
