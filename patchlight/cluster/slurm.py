"""Writing the Slurm scripts for a cohort, and submitting them."""

import csv
import io
import math
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from patchlight.atomic import write_text
from patchlight.encoding.catalog import SlideEncoderName, split_local
from patchlight.errors import InputError
from patchlight.features.feature_set import vectors_label
from patchlight.own_code import is_own_code
from patchlight.settings import PATHS, Settings
from patchlight.store.config import write_config
from patchlight.store.folder import OutputFolder

SLIDES_PER_TASK = 50
MOST_TASKS = 500
MOST_REQUEUES = 20


@dataclass(frozen=True)
class SlurmPlan:
    """The scripts for one cohort's jobs.

    All paths are absolute. With a `model`, the array predicts.
    """

    source: Path
    slides: Collection[Path]
    labels: Path | None
    trains: bool
    out: Path
    settings: Settings
    model: Path | None = None

    @property
    def folder(self) -> Path:
        return self.out / "slurm"

    @property
    def tasks(self) -> int:
        """The size of the job array."""
        by_default = min(math.ceil(len(self.slides) / SLIDES_PER_TASK), MOST_TASKS)
        return min(self.settings.shards or by_default, len(self.slides))

    @property
    def _config(self) -> Path:
        return self.folder / "settings.yaml"

    def write(self) -> Path:
        """Write the scripts, and return the one that submits the jobs."""
        settings = self.settings
        # A task that was given a GPU must not carry on quietly without it.
        device = "cuda" if settings.gpus else "cpu"
        write_config(
            self._config, settings.model_copy(update={"device": device, "engine": "local"})
        )
        (self.folder / "logs").mkdir(exist_ok=True)

        words = self._array_command()
        array_script = f"{words[0]}.sbatch"
        self._render("job.sbatch", array_script, tasks=self.tasks, gpus=settings.gpus, words=words)
        if self.trains:
            gpus = min(settings.gpus, settings.folds)
            words = self._training_command()
            self._render("job.sbatch", "train.sbatch", tasks=0, gpus=gpus, words=words)
        return self._render("submit.sh", "submit.sh", first=array_script, trains=self.trains)

    def _array_command(self) -> list[str]:
        if self.model:
            words = ["predict", str(self.model), str(self.source), *self._common_flags()]
            if self.settings.overwrite:
                words.append("--overwrite")
        else:
            words = ["extract", str(self.source), *self._common_flags()]
        if self.settings.trust_remote_code:
            words.append("--trust-remote-code")
        return words

    def _training_command(self) -> list[str]:
        label = vectors_label(self.settings.slide_encoder)
        features = OutputFolder(self.out).vectors / label if label else self.out
        words = ["train", str(features), *self._common_flags()]
        if self.settings.overwrite:
            words.append("--overwrite")
        return words

    def _common_flags(self) -> list[str]:
        flags = [f"--out={self.out}", f"--config={self._config}"]
        if self.labels:
            flags.append(f"--labels={self.labels}")
        return flags

    def _render(self, template: str, name: str, **values: object) -> Path:
        environment = Environment(
            loader=PackageLoader(__package__),
            undefined=StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )
        environment.filters["quoted"] = lambda word: shlex.quote(str(word))
        text = environment.get_template(template).render(
            settings=self.settings,
            variables=self._variables(),
            program=self._program,
            most_requeues=MOST_REQUEUES,
            **values,
        )
        write_text(self.folder / name, text)
        return self.folder / name

    @property
    def _imports_own_code(self) -> bool:
        settings = self.settings
        names = (settings.model, settings.encoder, settings.model_class, settings.slide_encoder)
        return any(is_own_code(name) for name in names if name)

    def _variables(self) -> dict[str, str]:
        """The environment in which tasks find the weights that were fetched ahead, offline."""
        prefix = "APPTAINERENV_" if self.settings.image else ""
        variables = {"HF_HUB_CACHE": _hub_cache(), "HF_HUB_OFFLINE": "1"}
        if self._imports_own_code:
            search_path = [os.environ.get("PYTHONPATH"), str(Path.cwd())]
            variables["PYTHONPATH"] = os.pathsep.join(entry for entry in search_path if entry)
        return {prefix + name: value for name, value in variables.items()}

    @cached_property
    def _program(self) -> list[list[str]]:
        """The words that start patchlight, a list for each line of the script."""
        if self.settings.image is None:
            return [[sys.executable, "-P", "-m", "patchlight"]]
        gpu = ["--nv"] if self.settings.gpus else []
        mounts = [["--mount", _mount(path)] for path in self._needed_folders()]
        return [["apptainer", "exec", *gpu], *mounts, [str(self.settings.image), "patchlight"]]

    def _needed_folders(self) -> list[Path]:
        """The outermost folders that the container must mount, with the targets of links."""
        folders = set()
        for path in self._needed_paths():
            for spelling in (path, path.resolve()):
                normalised = Path(os.path.normpath(spelling))
                folders.add(normalised if normalised.is_dir() else normalised.parent)
        return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))

    def _needed_paths(self) -> list[Path]:
        """The existing files and folders that the jobs read or write."""
        settings = self.settings
        paths = [self.source, self.labels, self.model, self.out, Path(_hub_cache()), *self.slides]
        # The image is opened from outside the container.
        paths += [getattr(settings, name) for name in PATHS if name != "image"]
        _, local_weights = split_local(settings.encoder)
        paths.append(local_weights)
        if settings.slide_encoder:
            paths.append(SlideEncoderName.parse(settings.slide_encoder).folder)
        if self._imports_own_code:
            paths.append(Path.cwd())
        return [path for path in paths if path and path.exists()]


def _hub_cache() -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    return HF_HUB_CACHE


def _mount(folder: Path) -> str:
    """A --mount value. It is CSV, so unlike --bind it can name a path with a comma or a colon."""
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(["type=bind", f"src={folder}", f"dst={folder}"])
    return text.getvalue()


def require_sbatch() -> None:
    if shutil.which("sbatch") is None:
        raise InputError("sbatch is not found. Run this on a Slurm login node, or add --dry-run.")


def submit_jobs(script: Path) -> list[str]:
    """Queue the jobs. Return the id of the array and, if there is one, of the training job."""
    done = subprocess.run(["bash", script], capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(
            f"Slurm refused the job: {' '.join(done.stderr.split())} Check --partition, --account, "
            "--qos, --constraint, --gpus, --gpu-type, --cpus, --memory, --time and --sbatch. "
            "Nothing is queued."
        )
    return done.stdout.split()
