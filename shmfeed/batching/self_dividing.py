"""Recognises a generator or iterable that takes a rank's share by itself. Dividing it again would lose rows."""

from dataclasses import replace
from types import FunctionType

from shmfeed.batching import objects
from shmfeed.plan.loader_traits import LoaderTraits

_NAMES_OF_A_RANK = {"rank", "RANK", "get_rank", "global_rank", "process_index", "split_dataset_by_node"}


def noted_in(traits: LoaderTraits, code: object) -> LoaderTraits:
    found = list(objects.walk({"": code}))
    own = [
        each for each in found if isinstance(each, FunctionType) and objects.is_users_file(each.__code__.co_filename)
    ]
    names = {name for each in own for _, name in objects.instructions(each.__code__) if isinstance(name, str)}
    if any(type(each).__name__ == "DistributedConfig" and getattr(each, "world_size", 1) != 1 for each in found):
        traits = replace(
            traits,
            may_divide_itself=True,
            indivisible="split_dataset_by_node has given this process its share already, so dividing that among ranks "
            "would lose rows. Leave that call out, or pass rank=0, world_size=1.",
        )
    return replace(traits, may_divide_itself=True) if names & _NAMES_OF_A_RANK else traits
