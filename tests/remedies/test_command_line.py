"""The command line's remedies are pasted into the next command."""

import re
import sys

import numpy as np
import pytest
from PIL import Image

from shmfeed.cli import main

MODULE = "import numpy, shmfeed\npipeline = shmfeed.Pipeline(numpy.arange(3, 8), 5, shuffle=False)\n"


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("data.npz", x=np.arange(3, 8), y=np.zeros(5))
    (tmp_path / "peeked.py").write_text(MODULE)
    (tmp_path / "pictures").mkdir()
    for grey in 3, 7:
        Image.new("L", (2, 2), grey).save(f"pictures/{grey}.png")


@pytest.mark.parametrize(
    ("mistake", "words", "remedy"),
    [
        ("data.npz:x", r"Choose from it with: (.+)", "{} --no-shuffle"),
        ("pictures --no-shuffle", r"Give one: (.+)", "pictures --no-shuffle {}"),
        ("peeked.py", r"as in (.+)\.", "{}"),
        ("peeked.py:pipeline --key x", r"--key cannot be used .* Leave that out()", "peeked.py:pipeline"),
    ],
)
def test_each_remedy_leads_to_the_right_batch(mistake, words, remedy, capsys, monkeypatch):
    def peek(arguments):
        """Its exit code, which is the message of an error."""
        monkeypatch.setattr(sys, "argv", ["shmfeed", "peek", *arguments.split()])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code

    monkeypatch.setattr(sys, "path", list(sys.path))
    assert peek(remedy.format(re.search(words, peek(mistake))[1])) == 0
    assert "3 to 7, mean 5" in capsys.readouterr().out
