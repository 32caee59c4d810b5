"""Which of an iterable's generators keep the seeds that they came with, and which differ from process to process."""

import random
from typing import Any

import numpy as np

from shmfeed.batching import objects
from shmfeed.batching.seeding import Saved


def is_of_datasets(holder: object, _: str = "") -> bool:
    """That library's objects take all that varies from `set_epoch`, and start each pass afresh."""
    return str(type(holder).__module__).startswith("datasets.")


class OwnSeeds:
    def __init__(self, iterable: object, held: list[Saved]) -> None:
        found = list(objects.walk({"": iterable}))
        steps = list(filter(is_of_datasets, found))
        names = {type(step).__name__.removesuffix("ExamplesIterable") for step in steps}
        #: Whether it is a `datasets` object with no shuffle. A new epoch would reorder its files all the same.
        self.is_unshuffled_stream = is_of_datasets(iterable) and "BufferShuffled" not in names
        #: Those whose seed the user is known to have chosen.
        self.chosen = [saved for saved in held if _has_chosen_seed(saved.held.generator)]
        # `shuffle` has drawn its order of files already, and a `take` and a `skip` would overlap if seeded anew.
        is_settled = bool(names & {"BufferShuffled", "Take", "Skip"})
        of_steps = {id(part) for part in _generators_of(steps)}
        self.never_seeded = [
            saved for saved in (held if is_settled else self.chosen) if id(saved.held.generator) in of_steps
        ]
        #: Why another process would have other samples whatever is seeded here, with the remedy, or None.
        self.unrepeatable: str | None = None
        of_user = _generators_of([each for each in found if objects.is_users_class(type(each))])
        if is_settled and any(_is_from_system(each) and _is_unused(each) for each in _generators_of(steps)):
            self.unrepeatable = "was shuffled or interleaved with no seed. Give that call one, as in shuffle(seed=0)"
        elif any(_is_from_system(each) and not _is_unused(each) for each in of_user):
            self.unrepeatable = "has already drawn from a generator with no seed. Give that one, as in default_rng(0)"


def _generators_of(holders: list[object]) -> list[np.random.Generator]:
    parts = (part for holder in holders for part in objects.attributes(holder).values())
    return [part for part in parts if issubclass(type(part), np.random.Generator)]


def _is_from_system(generator: Any) -> bool:
    """NumPy takes 128 bits from the operating system, and people choose far fewer."""
    entropy = getattr(getattr(getattr(generator, "_bit_generator", generator), "_seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy.bit_length() > 96


def _is_unused(generator: Any) -> bool:
    bits = generator.bit_generator
    return str(bits.state) == str(type(bits)(bits._seed_seq).state)


def _has_chosen_seed(generator: object) -> bool:
    if not isinstance(generator, random.Random):
        return not _is_from_system(generator)
    return not isinstance(generator, random.SystemRandom) and _has_short_seed(generator)


def _has_short_seed(generator: random.Random) -> bool:
    """Whether it is as a seed of up to 64 bits left it. It keeps no seed, but one can be worked out from its state.

    The Mersenne Twister starts from fixed words, adds the seed's words to them in turn, and stirs them once more.
    """
    words, fixed = generator.getstate()[1], np.random.RandomState(19650218).get_state(legacy=False)["state"]["key"]

    def unstirred(at: int) -> int:
        return int((words[at] + at) ^ (words[at - 1] ^ words[at - 1] >> 30) * 1566083941) % 2**32

    def added(at: int) -> int:
        before = unstirred(at - 1)
        return (unstirred(at) - (int(fixed[at]) ^ (before ^ before >> 30) * 1664525)) % 2**32

    return added(10) == added(12)
