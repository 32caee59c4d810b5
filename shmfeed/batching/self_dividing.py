"""Recognises a generator or iterable that takes a rank's share by itself. Dividing it again would lose rows."""

from dataclasses import replace
from types import FunctionType

from shmfeed.batching import objects
from shmfeed.batching.own_seeds import is_of_datasets
from shmfeed.plan.loader_traits import LoaderTraits

# Of WebDataset and of `datasets`.
_SPLITTERS = {"split_by_node", "split_dataset_by_node"}
_NAMES_OF_A_RANK = {"rank", "RANK", "get_rank", "global_rank", "process_index", *_SPLITTERS}


def noted_in(traits: LoaderTraits, code: object, *, is_iterable: bool) -> LoaderTraits:
    found = list(objects.walk({"": code}))
    functions = [each for each in found if isinstance(each, FunctionType)]
    if is_iterable:
        # It may keep only its own files when it is made.
        makers = (vars(each).get("__init__") for each in found if issubclass(type(each), type))
        functions += [each for each in makers if isinstance(each, FunctionType)]
    own = [each for each in functions if objects.is_users_file(each.__code__.co_filename)]
    names = {name for each in own for _, name in objects.instructions(each.__code__) if isinstance(name, str)}
    names |= {each.__name__ for each in functions} & _SPLITTERS
    if any(type(each).__name__ == "DistributedConfig" and getattr(each, "world_size", 1) != 1 for each in found):
        traits = replace(
            traits,
            may_divide_itself=True,
            indivisible="split_dataset_by_node has given this process its share already, so dividing that among ranks "
            "would lose rows. Leave that call out, or pass rank=0, world_size=1.",
        )
    if names & _NAMES_OF_A_RANK:
        return replace(traits, may_divide_itself=True, names_a_rank=is_iterable)
    # Its `shard` leaves no trace.
    return replace(traits, may_divide_itself=True) if is_iterable and any(map(is_of_datasets, found)) else traits
