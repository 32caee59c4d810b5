"""A case is a mistake, and each remedy that its error names, with the values that the remedy must lead to."""

import re
from collections.abc import Mapping
from functools import partial

import pytest

import shmfeed

FEED_OPTIONS = ("workers", "memory", "name", "timeout", "rank", "world_size")


def plain(value):
    """As lists and dicts, which compare by their values."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def started(source, batch_size=None, **options):
    """A feed, by default in order and with no other process. The options are those of Pipeline and of start."""
    for_feed = {"workers": 0} | {name: options.pop(name) for name in FEED_OPTIONS if name in options}
    options.setdefault("shuffle", None if "order" in options else False)
    return shmfeed.start(shmfeed.Pipeline(source, batch_size, **options), **for_feed)


def read(*arguments, epochs=1, ranks=None, **options):
    """The batches of so many epochs, in one list. With `ranks`, such a list for each."""
    if ranks:
        return [read(*arguments, epochs=epochs, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    with started(*arguments, **options) as feed:
        return [plain(batch) for _ in range(epochs) for batch in feed]


def reading(*arguments, **options):
    return partial(read, *arguments, **options)


def plus(call, **fixed):
    """The same call, with the options that a message spells out, such as `pad=0`."""
    return lambda *texts: call(**eval(f"dict({', '.join(texts)})"), **fixed)


def written(after, **names):
    """Runs a message's own code, and gives its value to `after`."""
    return lambda code: after(eval(code, {"shmfeed": shmfeed, **names}))


def follow(mistake, *remedies):
    """Each remedy is its words, a call and that call's result. The call gets what stands at each … of the words."""
    with pytest.raises(shmfeed.ShmfeedError) as caught:
        mistake()
    for words, call, expected in remedies:
        found = re.search(re.escape(words).replace("…", "(.+?)"), str(caught.value) + "\n")
        assert found, f"{words!r} is not in: {caught.value}"
        assert plain(call(*found.groups())) == plain(expected), words


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))
