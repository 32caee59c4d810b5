"""What a pipeline that stands for a torch DataLoader has of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from shmfeed.protocol import View


@dataclass(frozen=True)
class LoaderTraits:
    #: The share that a feed takes where it is given no rank.
    share: View | None = None
    #: These four are as in `Info`.
    indivisible: str | None = None
    may_divide_itself: bool = False
    names_a_rank: bool = False
    hinted_samples: int | None = None
    #: Whether its collate function is known not to write to samples, which then need no copies.
    only_reads_samples: bool = False
    #: Whether the generators that its sampler holds go on from their own state, and are not seeded.
    sampler_keeps_seeds: bool = False
    worker_init_fn: Any = None
    #: How many workers that function expects.
    workers: int | None = None
    #: Goes into the seeds of samples and batches, but not of the order, which ranks must agree on.
    salt: int = 0
    #: Called before each pass. It gives the epoch that the caller has last set on the loader's own sampler or dataset.
    stated_epoch: Callable[[], int] | None = None

    def taking_its_own_share(self, who: str, rank: int | None = None) -> "LoaderTraits":
        why = f"{who} already takes this rank's share, so dividing it again would lose rows."
        return replace(
            self, share=View(), salt=self.salt + (rank or 0), indivisible=f"{why} Leave rank and world_size out."
        )
