"""Running this machine's workers: one for each GPU."""

from collections import deque
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Protocol

from patchlight.pipeline.extraction.supervisor import Ready, Setup, Supervisor
from patchlight.pipeline.extraction.tally import Tally
from patchlight.store.outcomes import Outcome


class Workers(Protocol):
    ready: Ready

    def run(self, jobs: list[Outcome], tally: Tally) -> None: ...

    def close(self) -> None: ...


class NodeWorkers:
    """This machine's workers. The first starts at once, so that its recipe can be checked."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._supervisors = [Supervisor(setup)]
        self.ready = self._supervisors[0].ready

    def run(self, jobs: list[Outcome], tally: Tally) -> None:
        waiting = deque(jobs)
        workers = min(self.ready.workers, len(jobs))

        def work(index: int) -> None:
            supervisor = self._supervisors[0]
            if index > 0:
                supervisor = Supervisor(self._setup.model_copy(update={"index": index}))
                self._supervisors.append(supervisor)
            supervisor.run(waiting, tally.on_outcome, tally.on_progress)

        with ThreadPoolExecutor(workers) as pool:
            try:
                for running in as_completed([pool.submit(work, i) for i in range(workers)]):
                    running.result()
            except BaseException:
                waiting.clear()
                self.close()
                raise
        tally.log_speed(self.ready, workers)

    def close(self) -> None:
        for supervisor in self._supervisors:
            supervisor.close()
