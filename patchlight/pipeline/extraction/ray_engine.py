"""The per-slide work on a Ray cluster: an actor for each GPU, or for each node that has none."""

import logging
import os
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from patchlight.errors import InputError, PatchlightError, StoppedError
from patchlight.pipeline.extraction.supervisor import Ready, Setup, Supervisor, Tally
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

# Several slides a call, so that reading goes on across their boundaries.
MOST_SLIDES_A_CALL = 8
RESTARTS = 10
SAY_WAITING_S = 30.0


@dataclass
class _Answer:
    outcomes: list[Outcome] = field(default_factory=list)
    progress: list[dict[str, Any]] = field(default_factory=list)
    notes: list[tuple[int, str]] = field(default_factory=list)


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
        self._answer.notes.append((record.levelno, record.getMessage()))

    def ready(self) -> Ready:
        return self._started().ready

    def process(self, jobs: list[Outcome], expected: Ready) -> _Answer:
        if self._started().ready.recipe != expected.recipe:
            raise StoppedError("The nodes have different weights for the encoder. Share HF_HOME.")
        if not self._setup.folder.is_dir():
            raise StoppedError(f"A node does not see {self._setup.folder}. Use a shared disk.")
        self._started().run(deque(jobs), self._answer.outcomes.append, self._answer.progress.append)
        answer, self._answer = self._answer, _Answer()
        return answer

    def _started(self) -> Supervisor:
        # Not in __init__, where Ray would report a refusal as the actor's death.
        self._supervisor = self._supervisor or Supervisor(self._setup)
        return self._supervisor


class RayWorkers:
    """Joins the running cluster at RAY_ADDRESS. It starts none, and stops none."""

    def __init__(self, setup: Setup) -> None:
        self._is_own_connection = not ray.is_initialized()
        if self._is_own_connection:
            _connect()
        self._actors: list[Any] = []
        try:
            self._room, resources = _layout(setup)
            self._needs = resources["num_cpus"], resources["num_gpus"]
            settings = setup.settings.model_copy(update=_worker_settings(resources))
            self._setup = setup.model_copy(update={"settings": settings})
            options: dict[str, Any] = {
                "max_restarts": RESTARTS,
                "max_task_retries": RESTARTS,
                **resources,
            }
            self._kind: Any = ray.remote(**options)(_SlideActor)
            first = self._new_actor().ready.remote()
            self.ready: Ready = _result(self._next_finished([first], has_started=False)[0])
        except BaseException:
            self.close()
            raise

    def run(self, jobs: list[Outcome], tally: Tally) -> None:
        waiting = deque(jobs)
        while len(self._actors) < min(self._room, len(jobs)):
            self._new_actor()
        # An actor gets slides only once it has started: on a busy cluster, some never will.
        starting = {actor.ready.remote(): actor for actor in self._actors}
        running: dict[Any, Any] = {}
        while waiting or running:
            for call in self._next_finished([*starting, *running], has_started=bool(running)):
                if call in running:
                    _pass_on(_result(call), tally)
                actor = starting.pop(call, None) or running.pop(call)
                size = min(-(-len(waiting) // (2 * len(self._actors))), MOST_SLIDES_A_CALL)
                if chunk := [waiting.popleft() for _ in range(size)]:
                    running[actor.process.remote(chunk, self.ready)] = actor
                    continue
                # Their places may be needed to restart one whose node is gone.
                for spare in (actor, *starting.values()):
                    ray.kill(spare)
                starting.clear()
        tally.log_speed(self.ready, len(self._actors))

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        if self._is_own_connection:
            ray.shutdown()

    def _next_finished(self, calls: list[Any], has_started: bool) -> list[Any]:
        patience_s = SAY_WAITING_S
        while not (finished := ray.wait(calls, timeout=patience_s)[0]):
            patience_s *= 2
            if not has_started:
                free = ray.available_resources()
                log.warning(
                    f"No worker has started yet. Each needs {_described(*self._needs)}, and Ray "
                    f"has {_described(free.get('CPU', 0), free.get('GPU', 0))} free. See 'ray "
                    "status', or lower --workers."
                )
        return finished

    def _new_actor(self) -> Any:
        self._actors.append(self._kind.remote(self._setup))
        return self._actors[-1]


def _described(cpus: float, gpus: float) -> str:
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


def _layout(setup: Setup) -> tuple[int, dict[str, int]]:
    """How many actors there is room for, and what each reserves."""
    device = "cpu" if setup.settings.precision == "int8" else setup.settings.device
    nodes = [
        node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")
    ]
    with_gpus = [node for node in nodes if node.get("GPU") and device != "cpu"]
    if not with_gpus and (device.startswith("cuda") or not nodes):
        raise InputError(f"The Ray cluster has no node for --device {device}. See 'ray status'.")
    if with_gpus:
        cpus = setup.settings.workers or max(1, min(int(n["CPU"] // n["GPU"]) for n in with_gpus))
        room = sum(int(min(node["GPU"], node["CPU"] // cpus)) for node in with_gpus)
    else:
        cpus = setup.settings.workers or int(min(node["CPU"] for node in nodes))
        room = sum(int(node["CPU"] // cpus) for node in nodes)
    if room == 0:
        raise InputError(f"No node of the Ray cluster has {cpus} CPUs. Lower --workers.")
    return room, {"num_cpus": cpus, "num_gpus": int(bool(with_gpus))}


def _worker_settings(resources: dict[str, int]) -> dict[str, Any]:
    # Ray shows each actor only its own GPU.
    return {
        "workers": resources["num_cpus"],
        "device": "cuda:0" if resources["num_gpus"] else "cpu",
    }


def _result(call: Any) -> Any:
    try:
        return ray.get(call)
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), PatchlightError):
            raise cause from None
        raise StoppedError(
            f"Ray gave up on a worker ({str(error).strip().splitlines()[-1]}). Run the command "
            "again to go on."
        ) from error


def _pass_on(answer: _Answer, tally: Tally) -> None:
    for level, text in answer.notes:
        log.log(level, "%s", text)
    for message in answer.progress:
        tally.on_progress(message)
    for outcome in answer.outcomes:
        tally.on_outcome(outcome)
