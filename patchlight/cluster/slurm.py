"""Writing the Slurm scripts for a cohort, and submitting them."""

import csv
import io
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
from patchlight.encoders.catalog import SlideEncoderName, split_local
from patchlight.errors import InputError
from patchlight.features.feature_set import vectors_label
from patchlight.own_code import is_own_code
from patchlight.settings import Settings
from patchlight.store.config import write_config
from patchlight.store.folder import OutputFolder

SLIDES_A_TASK, MOST_TASKS = 50, 500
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
        usual = min(-(-len(self.slides) // SLIDES_A_TASK), MOST_TASKS)
        return min(self.settings.shards or usual, len(self.slides))

    def write(self) -> Path:
        """Write the scripts, and give the one that submits the jobs."""
        # A task that was given a GPU must not carry on quietly without it.
        device = "cuda" if self.settings.gpus else "cpu"
        config = self.folder / "settings.yaml"
        write_config(config, self.settings.model_copy(update={"device": device, "engine": "local"}))
        (self.folder / "logs").mkdir(exist_ok=True)
        shared = [f"--out={self.out}", f"--config={config}"]
        shared += [f"--labels={self.labels}"] if self.labels else []
        overwrite = ["--overwrite"] if self.settings.overwrite else []
        words = ["extract", self.source, *shared]
        if self.model:
            words = ["predict", self.model, self.source, *shared, *overwrite]
        words += ["--trust-remote-code"] if self.settings.trust_remote_code else []
        gpus, first = self.settings.gpus, f"{words[0]}.sbatch"
        self._render("job.sbatch", first, tasks=self.tasks, gpus=gpus, words=words)
        if self.trains:
            label = vectors_label(self.settings.slide_encoder)
            features = OutputFolder(self.out).vectors / label if label else self.out
            words, gpus = ["train", features, *shared, *overwrite], min(gpus, self.settings.folds)
            self._render("job.sbatch", "train.sbatch", tasks=0, gpus=gpus, words=words)
        return self._render("submit.sh", "submit.sh", first=first, trains=self.trains)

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
        return any(map(is_own_code, filter(None, names)))

    def _variables(self) -> dict[str, str]:
        """The environment in which tasks find the weights that were fetched ahead, offline."""
        prefix = "APPTAINERENV_" if self.settings.image else ""
        variables = {"HF_HUB_CACHE": _hub_cache(), "HF_HUB_OFFLINE": "1"}
        if self._imports_own_code:
            variables["PYTHONPATH"] = os.pathsep.join(
                filter(None, [os.environ.get("PYTHONPATH"), str(Path.cwd())])
            )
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
        settings = self.settings
        named = [
            self.source,
            self.labels,
            self.model,
            self.out,
            settings.roi,
            settings.masks,
            settings.annotations,
            settings.splits,
            settings.slide_table,
        ]
        named += [Path(_hub_cache()), split_local(settings.encoder)[1]]
        if settings.slide_encoder:
            named += [SlideEncoderName.parse(settings.slide_encoder).folder]
        named += [Path.cwd()] if self._imports_own_code else []
        paths = [path for path in (*named, *self.slides) if path and path.exists()]
        real = {Path(os.path.normpath(p)) for path in paths for p in (path, path.resolve())}
        folders = {path if path.is_dir() else path.parent for path in real}
        return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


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
    """The ids of the array and, if there is one, of the training job."""
    done = subprocess.run(["bash", script], capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(
            f"Slurm refused the job: {' '.join(done.stderr.split())} Check --partition, --account, "
            "--qos, --constraint, --gpus, --gpu-type, --cpus, --memory, --time and --sbatch. "
            "Nothing is queued."
        )
    return done.stdout.split()
