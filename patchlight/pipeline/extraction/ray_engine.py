"""The per-slide work on a Ray cluster: an actor for each GPU, or for each node that has none."""

import logging
import math
import os
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from patchlight.errors import InputError, PatchlightError, StoppedError
from patchlight.pipeline.extraction.supervisor import Ready, Setup, SlideProgress, Supervisor, Tally
from patchlight.store.outcomes import Outcome
from patchlight.text import count

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
try:
    import ray
except ImportError as error:
    raise InputError(
        '--engine ray needs Ray. In patchlight\'s folder: pip install ".[ray]"'
    ) from error

log = logging.getLogger(__name__)

# A task has several slides, so that an actor reads the next slide while it encodes one.
MOST_SLIDES_PER_TASK = 8
RESTARTS = 10
FIRST_WARNING_S = 30.0


class _Layout(NamedTuple):
    """How many actors the cluster has room for, and the CPUs and GPUs that each one reserves."""

    actors: int
    cpus: int
    gpus: int


@dataclass
class _Answer:
    """What an actor collected during one task. `logs` holds each record's level and text."""

    outcomes: list[Outcome] = field(default_factory=list)
    progress: list[SlideProgress] = field(default_factory=list)
    logs: list[tuple[int, str]] = field(default_factory=list)


class _SlideActor(logging.Handler):
    """A Ray actor around the same supervised worker as on one machine: a crash costs one slide."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._setup = setup
        self._supervisor: Supervisor | None = None
        self._answer = _Answer()
        logging.getLogger("patchlight").addHandler(self)
        logging.getLogger("patchlight").setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        self._answer.logs.append((record.levelno, record.getMessage()))

    def ready(self) -> Ready:
        return self._started().ready

    def process(self, jobs: list[Outcome], expected: Ready) -> _Answer:
        if self._started().ready.recipe != expected.recipe:
            raise StoppedError("The nodes have different encoder weights. Share HF_HUB_CACHE.")
        if not self._setup.folder.is_dir():
            raise StoppedError(f"A node does not see {self._setup.folder}. Use a shared disk.")
        self._started().run(deque(jobs), self._answer.outcomes.append, self._answer.progress.append)
        answer = self._answer
        self._answer = _Answer()
        return answer

    def _started(self) -> Supervisor:
        # Started on first use. Ray would report an error in __init__ as the actor's death.
        if self._supervisor is None:
            self._supervisor = Supervisor(self._setup)
        return self._supervisor


class RayWorkers:
    """Workers on the running cluster at RAY_ADDRESS. No cluster is started or stopped."""

    def __init__(self, setup: Setup) -> None:
        self._is_own_connection = not ray.is_initialized()
        if self._is_own_connection:
            _connect()
        self._actors: list[Any] = []
        try:
            self._layout = _choose_layout(setup)
            self._setup = _actor_setup(setup, self._layout)
            self._actor_class: Any = ray.remote(
                max_restarts=RESTARTS,
                max_task_retries=RESTARTS,
                num_cpus=self._layout.cpus,
                num_gpus=self._layout.gpus,
            )(_SlideActor)
            first_start = self._new_actor().ready.remote()
            self._wait([first_start], has_started=False)
            self.ready: Ready = _result(first_start)
        except BaseException:
            self.close()
            raise

    def run(self, jobs: list[Outcome], tally: Tally) -> None:
        waiting = deque(jobs)
        while len(self._actors) < min(self._layout.actors, len(jobs)):
            self._new_actor()
        # Both map a task to its actor. An actor gets slides only once it has started, because on a
        # busy cluster some actors never start.
        starting = {actor.ready.remote(): actor for actor in self._actors}
        running: dict[Any, Any] = {}
        while waiting or running:
            for task in self._wait([*starting, *running], has_started=bool(running)):
                if task in running:
                    _report(_result(task), tally)
                    actor = running.pop(task)
                else:
                    actor = starting.pop(task)
                chunk = self._next_chunk(waiting)
                if chunk:
                    running[actor.process.remote(chunk, self.ready)] = actor
                    continue
                # Free the idle actors' resources. Ray may need them to restart a lost actor.
                for idle in (actor, *starting.values()):
                    ray.kill(idle)
                starting.clear()
        tally.log_speed(self.ready, len(self._actors))

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._is_own_connection:
            ray.shutdown()

    def _next_chunk(self, waiting: deque[Outcome]) -> list[Outcome]:
        """Take one task's slides. Chunks shrink near the end, so that actors finish together."""
        size = math.ceil(len(waiting) / (2 * len(self._actors)))
        return [waiting.popleft() for _ in range(min(size, MOST_SLIDES_PER_TASK))]

    def _wait(self, tasks: list[Any], has_started: bool) -> list[Any]:
        """Wait for a task to finish. Until a worker has started, warn at growing intervals."""
        timeout_s = FIRST_WARNING_S
        while True:
            finished, _ = ray.wait(tasks, timeout=timeout_s)
            if finished:
                return finished
            timeout_s *= 2
            if not has_started:
                resources = ray.available_resources()
                needed = _describe_resources(self._layout.cpus, self._layout.gpus)
                free = _describe_resources(resources.get("CPU", 0), resources.get("GPU", 0))
                log.warning(
                    f"No worker has started yet. Each needs {needed}, and Ray has {free} free. "
                    "See 'ray status', or lower --workers."
                )

    def _new_actor(self) -> Any:
        actor = self._actor_class.remote(self._setup)
        self._actors.append(actor)
        return actor


def _describe_resources(cpus: float, gpus: float) -> str:
    return f"{count(int(cpus), 'CPU')} and {count(int(gpus), 'GPU')}"


def _connect() -> None:
    try:
        ray.init(
            os.environ.get("RAY_ADDRESS", "auto"), logging_level=logging.ERROR, log_to_driver=False
        )
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"No Ray cluster could be joined ({cause}). Start one with "
            "'ray start', or set RAY_ADDRESS and, if it has a token, RAY_AUTH_TOKEN."
        ) from error


def _choose_layout(setup: Setup) -> _Layout:
    settings = setup.settings
    device = "cpu" if settings.precision == "int8" else settings.device
    nodes = [
        node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
    ]
    gpu_nodes = [node for node in nodes if node.get("GPU") and device != "cpu"]
    if gpu_nodes:
        cpus_per_gpu = min(int(node["CPU"] // node["GPU"]) for node in gpu_nodes)
        cpus = settings.workers or max(1, cpus_per_gpu)
        actors = sum(int(min(node["GPU"], node["CPU"] // cpus)) for node in gpu_nodes)
    elif nodes and not device.startswith("cuda"):
        cpus = settings.workers or int(min(node["CPU"] for node in nodes))
        actors = sum(int(node["CPU"] // cpus) for node in nodes)
    else:
        raise InputError(f"The Ray cluster has no node for --device {device}. See 'ray status'.")
    if actors == 0:
        raise InputError(f"No node of the Ray cluster has {cpus} CPUs. Lower --workers.")
    return _Layout(actors, cpus, gpus=1 if gpu_nodes else 0)


def _actor_setup(setup: Setup, layout: _Layout) -> Setup:
    # Ray shows each actor only its own GPU.
    device = "cuda:0" if layout.gpus else "cpu"
    settings = setup.settings.model_copy(update={"workers": layout.cpus, "device": device})
    return setup.model_copy(update={"settings": settings})


def _result(task: Any) -> Any:
    """A finished task's value. An error of patchlight's in the actor is raised as it was."""
    try:
        return ray.get(task)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, PatchlightError):
            raise cause from None
        last_line = str(error).strip().splitlines()[-1]
        raise StoppedError(
            f"Ray gave up on a worker ({last_line}). Run the command again to resume."
        ) from error


def _report(answer: _Answer, tally: Tally) -> None:
    for level, text in answer.logs:
        log.log(level, "%s", text)
    for progress in answer.progress:
        tally.on_progress(progress)
    for outcome in answer.outcomes:
        tally.on_outcome(outcome)
