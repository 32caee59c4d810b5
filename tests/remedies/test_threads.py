"""The remedies for code that needs threads, which a fork does not carry. They share an interpreter with one."""

import pytest
from support import run_with_helpers

pytestmark = pytest.mark.heavy

ECHOING = """
import queue
import threading

def echo():
    def serve():
        while True:
            answers.put(questions.get())

    questions, answers = queue.SimpleQueue(), queue.SimpleQueue()
    threading.Thread(target=serve, daemon=True).start()
    return lambda value: questions.put(value) or answers.get()

started = echo()

def through_a_thread(value):
    return started(value)
"""
CHECKS = """
    import sys
    import threading
    from functools import cache

    import echoing
    import settings
    from remedies.following import follow, reading
    from shmfeed import samples

    DOUBLED = [[2, 4]]

    class Scaled:
        def __init__(self, scale, held=None):
            self.scale, self.held = scale, held

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return echoing.through_a_thread((index + 1) * self.scale(self))

    def scaled(scale, held=None, workers=1):
        return reading(samples(Scaled(scale, held)), 2, workers=workers)

    def in_sight(_):
        return settings.SCALE

    def out_of_sight(_):
        return vars(sys.modules["settings"])["scale".upper()]

    def locking(self):
        with self.held or threading.Lock():
            return 2

    settings.SCALE = 2
    in_the_object = cache(scaled(lambda self: self.held, 2))
    for scale, words in (in_sight, "Keep the value in the object"), (out_of_sight, "Keep that in the object"):
        follow(scaled(scale), (words, in_the_object, DOUBLED), ("workers=0", scaled(scale, workers=0), DOUBLED))
    follow(
        scaled(locking, threading.Lock()),
        ("Create it inside the function that uses it, or leave it out", scaled(locking), DOUBLED),
    )

    class Late:
        echo = None

        def on_epoch_end(self):
            self.has_ended = True

        def __len__(self):
            return 2000

        def __getitem__(self, index):
            # The thread is first needed in mid-epoch, which is too late to load the workers afresh.
            if index != 1500:
                return index
            self.echo = self.echo or echoing.echo()
            return self.echo(index)

    class Early(Late):
        echo = staticmethod(echoing.through_a_thread)

    follow(
        reading(samples(Early()), 1, workers=1),
        ("Start it on first use", reading(samples(Late()), 1, workers=1), [[row] for row in range(2000)]),
    )
"""


def test_each_remedy_leads_to_the_right_batches(tmp_path):
    (tmp_path / "settings.py").write_text("SCALE = 1")
    (tmp_path / "echoing.py").write_text(ECHOING)
    run_with_helpers(CHECKS, cwd=tmp_path)
