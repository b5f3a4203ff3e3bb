"""Work in a process for each GPU. Threads would share torch's seed, and wait for Python's lock."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

import torch
from joblib.externals import loky

from patchlight.errors import StoppedError


def on_each_device(
    work: Callable[[int, str], None], jobs: Iterable[int], devices: Sequence[str]
) -> Iterator[None]:
    """Call `work(job, device)` on whichever device is free, and yield as each job ends."""
    threads = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // len(devices)))}
    # loky, unlike multiprocessing, does not run the user's script again in each process.
    pools = [loky.ProcessPoolExecutor(1, env=threads) for _ in devices]
    waiting, idle = deque(jobs), list(range(len(devices)))
    running: dict[Future[None], int] = {}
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
            "A process that trained a fold has died, perhaps for lack of memory. Run the command "
            "again, with more memory or with --device cuda:0."
        ) from error
    finally:
        for pool in pools:
            pool.shutdown(kill_workers=True)
