"""The saved model: every fold's weights in one safetensors file, beside model.json."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from patchlight.models.base import MILModel
from patchlight.models.blend import Blend
from patchlight.models.burden import Burden
from patchlight.models.catalog import BURDEN, ModelSpec
from patchlight.models.committee import Committee
from patchlight.models.devices import stopping_without_memory
from patchlight.models.mean_pooling import LinearModel
from patchlight.pipeline.prediction.novelty import NoveltyMeter
from patchlight.store.model_info import FoldInfo, ModelInfo
from patchlight.tasks.base import Task
from patchlight.tasks.catalog import task_of


@dataclass(frozen=True)
class SavedModel:
    info: ModelInfo
    folds: list[MILModel]
    meter: NoveltyMeter | None
    baseline: LinearModel | None

    @classmethod
    @stopping_without_memory()
    def load(cls, folder: Path, info: ModelInfo, device: str) -> "SavedModel":
        """The model with its weights. For a user's own class, `require_named` must come first."""
        tensors = safetensors.torch.load(info.read_weights(folder))
        spec = ModelSpec(info.model, (info.origin.dimensions,), len(info.classes), info.options)
        folds = [
            restore(spec, task_of(info), fold, _under(f"fold{index}.", tensors)).to(device)
            for index, fold in enumerate(info.folds)
        ]
        meter = {name: array.numpy() for name, array in _under("novelty.", tensors).items()}
        if meter and info.lab and info.lab.centre:
            meter |= {"mean": np.array(info.lab.centre), "limit": np.array([info.lab.limit])}
        baseline = {name: array.numpy() for name, array in _under("baseline.", tensors).items()}
        return cls(
            info,
            folds,
            NoveltyMeter(**meter) if meter else None,
            LinearModel(**baseline) if baseline else None,
        )


def stored_tensors(model: MILModel) -> dict[str, Tensor]:
    """Copies of a model's weights, since safetensors takes no views or shared tensors."""
    return {name: tensor.cpu().clone().contiguous() for name, tensor in model.state_dict().items()}


def pack_weights(
    folds: Sequence[MILModel], meter: NoveltyMeter | None, baseline: LinearModel
) -> bytes:
    tensors = {
        f"fold{index}.{name}": tensor
        for index, model in enumerate(folds)
        for name, tensor in stored_tensors(model).items()
    }
    for part, arrays in (
        ("novelty", asdict(meter) if meter else {}),
        ("baseline", baseline._asdict()),
    ):
        for name, array in arrays.items():
            tensors[f"{part}.{name}"] = torch.from_numpy(np.ascontiguousarray(array))
    return safetensors.torch.save(tensors)


def restore(spec: ModelSpec, task: Task, fold: FoldInfo, tensors: dict[str, Tensor]) -> MILModel:
    """A fold's model, of the kind that `fold` states."""
    features, network = spec.instance_shape[0], replace(spec, name=fold.kind)
    model: MILModel = Burden(features)
    if fold.kind != BURDEN:
        model = Committee.of([network.build(task.objective(None)) for _ in range(fold.members)])
    if fold.mean_pooling_share:
        model = Blend(model, features, spec.classes)
    model.load_state_dict(tensors)
    return model.eval()


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
