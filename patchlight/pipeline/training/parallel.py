"""Running jobs in processes of their own, each on whichever device is free."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

from joblib.externals import loky

from patchlight.errors import StoppedError
from patchlight.threads import thread_variables

Job = TypeVar("Job")
Done = TypeVar("Done")


def on_each_device(
    work: Callable[[Job, str], Done], jobs: Iterable[Job], devices: Sequence[str], threads: int
) -> Iterator[Done]:
    """Call `work(job, device)` for every job, and yield the results as the jobs end.

    Each device gets one process of so many `threads`. "cpu" may be among them several times.
    """
    environment = thread_variables(threads)
    # loky, unlike multiprocessing, does not run the user's script again in each process.
    pools = [loky.ProcessPoolExecutor(1, env=environment) for _ in devices]
    waiting = deque(jobs)
    idle = list(range(len(devices)))
    running: dict[Future[Done], int] = {}
    try:
        while waiting or running:
            while waiting and idle:
                free = idle.pop()
                running[pools[free].submit(work, waiting.popleft(), devices[free])] = free
            for ended in wait(running, return_when=FIRST_COMPLETED).done:
                idle.append(running.pop(ended))
                yield ended.result()
    except loky.BrokenProcessPool as error:
        raise StoppedError(
            "A process that was training has died, perhaps for lack of memory. Run the command "
            "again, with more memory, fewer --workers, or --device cuda:0."
        ) from error
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)
