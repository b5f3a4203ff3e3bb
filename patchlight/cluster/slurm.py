"""Writing the Slurm scripts for a cohort, and submitting them."""

import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from patchlight.atomic import write_text
from patchlight.cluster.mounts import folders_to_mount, mount_option
from patchlight.encoding.catalog import SlideEncoderName, split_local
from patchlight.encoding.onnx_export import cache_folder
from patchlight.errors import InputError
from patchlight.features.feature_set import vectors_label
from patchlight.own_code import is_own_code
from patchlight.settings import PATHS, Settings
from patchlight.store.config import write_config
from patchlight.store.folder import OutputFolder, check_writable

log = logging.getLogger(__name__)

SLIDES_PER_TASK = 50
MOST_TASKS = 500
DEFAULT_ARRAY_LIMIT = 1001
MOST_REQUEUES = 20


@dataclass(frozen=True)
class SlurmPlan:
    """The scripts for one cohort's jobs.

    All paths are absolute. `tasks` is the array's size. With a `model`, the array predicts.
    """

    source: Path
    slides: Collection[Path]
    tasks: int
    labels: Path | None
    trains: bool
    out: Path
    settings: Settings
    model: Path | None = None

    @property
    def folder(self) -> Path:
        return self.out / "slurm"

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
    def _own_packages(self) -> list[str]:
        """The top-level modules of the user's own code that the jobs import."""
        settings = self.settings
        names = (settings.model, settings.encoder, settings.model_class, settings.slide_encoder)
        modules = [name.partition(":")[0] for name in names if name and is_own_code(name)]
        return [module.partition(".")[0] for module in modules]

    @cached_property
    def _python_path(self) -> list[Path]:
        """The folders in which the jobs look for the user's own code."""
        if not self._own_packages:
            return []
        entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        folders = [Path(entry).absolute() for entry in entries if entry]
        if self.settings.image:
            # The other folders hold the host's libraries, which would shadow those of the image.
            folders = [folder for folder in folders if _holds_any(folder, self._own_packages)]
        return [*folders, Path.cwd()]

    @cached_property
    def _export_cache(self) -> Path:
        """A writable folder for the encoder's ONNX export, so that not every task exports it."""
        folder = cache_folder().absolute()
        try:
            check_writable(folder)
        except InputError:
            folder = self.folder / "cache"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _variables(self) -> dict[str, str]:
        """The environment in which tasks find the weights that were fetched ahead, offline."""
        variables = {
            "HF_HUB_CACHE": str(_hub_cache()),
            "HF_HUB_OFFLINE": "1",
            "PATCHLIGHT_CACHE": str(self._export_cache),
        }
        python_path = os.pathsep.join(map(str, self._python_path))
        if self.settings.image is None:
            if python_path:
                variables["PYTHONPATH"] = python_path
            return variables
        # Apptainer passes the host's variables in, and a cluster's modules set these three.
        # --cleanenv would also drop CUDA_VISIBLE_DEVICES, and so use the GPUs of other jobs.
        variables |= {"PYTHONPATH": python_path, "PYTHONHOME": "", "CC": "gcc"}
        return {f"APPTAINERENV_{name}": value for name, value in variables.items()}

    @cached_property
    def _program(self) -> list[list[str]]:
        """The words that start patchlight, a list for each line of the script."""
        if self.settings.image is None:
            return [[sys.executable, "-P", "-m", "patchlight"]]
        gpu = ["--nv"] if self.settings.gpus else []
        folders = folders_to_mount(self._needed_paths())
        mounts = [["--mount", mount_option(folder)] for folder in folders]
        return [["apptainer", "exec", *gpu], *mounts, [str(self.settings.image), "patchlight"]]

    def _needed_paths(self) -> list[Path]:
        """The files and folders that the jobs read or write, if they exist."""
        settings = self.settings
        paths = [self.source, self.labels, self.out, *self.slides, *self._python_path]
        paths += [_hub_cache(), self._export_cache]
        # The image is opened from outside the container.
        paths += [getattr(settings, name) for name in PATHS if name != "image"]

        _, local_weights = split_local(settings.encoder)
        weights = [self.model, local_weights]
        if settings.slide_encoder:
            weights.append(SlideEncoderName.parse(settings.slide_encoder).folder)
        for path in filter(None, weights):
            # In a copy of the hub's cache, each file of a folder is a link that leads out of it.
            paths += [path, *path.glob("*")]
        if self.model:
            paths.append(OutputFolder(self.model.resolve().parent).training_patients)
        return [path for path in paths if path]


def _hub_cache() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).absolute()


def _holds_any(folder: Path, packages: Collection[str]) -> bool:
    return any(PathFinder.find_spec(package, [str(folder)]) for package in packages)


def array_size(slides: int, shards: int | None, limit: int | None) -> int:
    """The number of tasks in the job array. `limit` is the cluster's, if that is known."""
    if shards is None:
        return min(math.ceil(slides / SLIDES_PER_TASK), MOST_TASKS, limit or MOST_TASKS)
    tasks = min(shards, slides)
    if limit is not None and tasks > limit:
        raise InputError(
            f"This cluster allows {limit:,} tasks in a job array (Slurm's MaxArraySize or "
            f"max_array_tasks). Give --shards {limit} or fewer. Nothing is queued."
        )
    if limit is None and tasks > DEFAULT_ARRAY_LIMIT:
        log.warning(
            "Slurm refuses --shards over %d, unless the cluster has raised its MaxArraySize.",
            DEFAULT_ARRAY_LIMIT,
        )
    return tasks


def array_limit() -> int | None:
    """The most tasks that this cluster allows in a job array. None if Slurm does not say."""
    try:
        config = subprocess.run(
            ["scontrol", "show", "config"], capture_output=True, text=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
    return min(map(int, limits), default=None)


def require_sbatch() -> None:
    if shutil.which("sbatch") is None:
        raise InputError("sbatch is not found. Run this on a Slurm login node, or add --dry-run.")


def submit_jobs(script: Path) -> list[str]:
    """Queue the jobs. Return the id of the array and, if there is one, of the training job."""
    done = subprocess.run(["bash", script], capture_output=True, text=True, check=False)
    if done.returncode:
        answer = " ".join(done.stderr.split())
        # Each task of an array counts towards the limits on a user's or an account's jobs.
        if re.search("job array|MaxSubmit|GrpSubmit|SubmitJobs", answer, re.IGNORECASE):
            remedy = "The array has more tasks than you may queue. Give fewer with --shards"
        else:
            remedy = (
                "Check --partition, --account, --qos, --constraint, --gpus, --gpu-type, --cpus, "
                "--memory, --time, --shards and --sbatch"
            )
        raise InputError(f"Slurm refused the job: {answer} {remedy}. Nothing is queued.")
    return done.stdout.split()
