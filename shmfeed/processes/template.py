"""The template: holds the pipeline as it is in one epoch, and forks workers that share what it holds.

Where the user's object has epoch hooks, each epoch has a template of its own, forked from an earlier one. A hook
thus runs once, every worker sees its result, and workers of the epoch before are not disturbed.
"""

import gc
import os
import sys
import warnings

import msgspec

from shmfeed.batching import torch_workers
from shmfeed.errors import ShmfeedError
from shmfeed.linux import processes
from shmfeed.plan.recipe import Recipe
from shmfeed.processes import forking, worker
from shmfeed.processes.control import Ready, Settings
from shmfeed.processes.holding import InMemory, Pickled
from shmfeed.protocol import Failure


def serve_first(line: forking.ServerLine, settings: Settings, recipe: Recipe | None = None) -> None:
    """As the template of epoch 0. With no `recipe`, it loads the one that the settings name."""
    processes.keep_heap()
    # JAX and Python warn of any fork beside threads. If one needs them, that is found out.
    warnings.filterwarnings("ignore", ".*fork")
    try:
        holder = Pickled(settings, line) if settings.pickled else InMemory(settings, line, recipe)
    except ShmfeedError as error:
        return line.send(Ready(failure=Failure.of(error)))
    ready = Ready(holder.plan, holder.digest)
    while True:
        # A collection in a worker would otherwise write to every object that it inherits.
        gc.freeze()
        gc.enable()
        if ready.plan:
            processes.trim_heap()
        line.send(ready)
        order, line, descriptor = forking.fork_on_request(line, has_user_code=holder.has_user_code)
        if order.is_worker:
            torch_workers.this_process.slot = order.slot
            return worker.work(holder.maker(), line, descriptor, settings)
        os.close(descriptor)
        holder.advance(order.epoch, line)
        ready = Ready(digest=holder.digest)


def main() -> None:
    """As a fresh interpreter. Its arguments are the settings, and the descriptors that come with a Fork."""
    settings, (own, box, tether) = msgspec.json.decode(sys.argv[1], type=Settings), map(int, sys.argv[2:])
    forking.die_with(tether)
    forking.run_and_exit(lambda: serve_first(forking.connect(own, box), settings))


if __name__ == "__main__":
    main()
