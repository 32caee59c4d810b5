"""How text spells numbers. A column's marks are read as its own cells prove, never as another column's suggest."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

#: What stands for a missing number.
MISSING = ("", *"NA na N/A n/a #N/A #NA <NA> NaN nan NAN NULL null Null None \\N".split())  # noqa: SIM905
#: What a person would take for a number, in any country's spelling. Both `re` and Arrow's RE2 read it.
NUMERIC = (
    "^[-+\u2212(]?[$€£¥]? ?[-+]?"
    "([0-9]+([.,' \u00a0\u202f\u2019][0-9]{2,3})*([.,][0-9]*)?|[.,][0-9]+|(?i:inf|infinity))([eE][-+]?[0-9]+)?"
    "[ \u00a0]?[-%$€£¥)]?$"
)
# Addresses such as 10.20.30.40, and dates such as 01.02.2024, fit that too.
NOT_NUMERIC = r"^[0-9]+\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]{1,2}$|^[0-9]+[.,][0-9]{2}[.,][0-9]+$"
#: A number with marks between thousands. Fill in that mark, and what may follow.
_GROUPED = "^-?[1-9][0-9]{{0,2}}([{}][0-9]{{3}})+{}$"
# Unlike a point, a comma or a space, these between digits never set off decimals or the items of a list.
_ONLY_FOR_THOUSANDS = "'\u2019\u00a0\u202f"
_OTHER_MARK = {".": ",", ",": "."}

matches = pc.match_substring_regex


def characters(text: Any) -> bytes:
    """Searching these is far cheaper than any step that goes cell by cell."""
    return bytes(text.buffers()[2] or b"")


@dataclass
class Spelling:
    """What is known so far of one column of one text file."""

    #: The decimal mark, once the user or a cell has settled it.
    decimal: str | None
    #: Whether the user or a cell has settled that the other mark, or a space, sets off thousands.
    grouped: bool
    #: The mark that the file makes doubtful. Between commas, "1,2" is as likely a list as a number. In a file that
    #: may come from a country of decimal commas, 1.234 may be a whole number. Doubt only ever leads to an error.
    doubted: str | None
    #: Whether a space follows each separator.
    spaced: bool

    def is_plain(self, text: Any) -> bool:
        """Whether what Arrow takes for numbers in these cells are the right ones."""
        present = characters(text)
        if self.decimal is None and self.doubted != "." and b"." in present and b"," not in present:
            self.decimal = "."
        return self.decimal == "." or (b"." not in present and b"+" not in present)

    def respell(self, text: Any) -> Any:
        """Numbers as Arrow reads them. A cell with a mark that is not settled comes back as no number."""
        present = characters(text).decode(errors="ignore")
        if "+" in present or "\u2212" in present:
            text = pc.replace_substring(pc.replace_substring_regex(text, r"^\+([0-9.,])", r"\1"), "\u2212", "-")
        for mark in filter(present.__contains__, _ONLY_FOR_THOUSANDS):
            text = _join_digits(text, mark, ".,")
        self._learn(text, present)
        if self.decimal and self.grouped:
            for mark in filter(present.__contains__, _OTHER_MARK[self.decimal] + " "):
                text = _join_digits(text, mark, self.decimal)
        if self.decimal != "." and "." in present:
            text = pc.replace_substring(text, ".", "?")
        return pc.replace_substring(text, ",", ".") if self.decimal == "," else text

    def numbers_among(self, text: Any) -> Any:
        text = self.respell(pc.utf8_trim_whitespace(text))
        return np.asarray(text.filter(matches(text, r"^-?[0-9]+(\.[0-9]*)?$")).cast("float64"))

    def _learn(self, text: Any, present: str) -> None:
        marks = [mark for mark in ".," if mark in present and self.decimal in (None, mark)]
        for mark in marks:
            between = _OTHER_MARK[mark] + " "
            in_doubt = not self.grouped and any(one in present for one in between)
            if in_doubt and matches(text, _GROUPED.format(between, f"[{mark}][0-9]+")).true_count:
                self.decimal, self.grouped = mark, True
        for mark in marks if self.decimal is None else ():
            marked = text.filter(matches(text, f"^-?[0-9]*[{mark}][0-9]*([eE][-+]?[0-9]+)?$"))
            proven = matches(marked, _GROUPED.format(mark, "")).false_count > 0
            # A point needs proof only where it is doubted. A comma always does, and none counts where it is doubted.
            if (mark == "." and (proven or self.doubted != ".")) or (proven and self.doubted != ","):
                self.decimal = self.decimal or mark


def _join_digits(text: Any, mark: str, decimal: str) -> Any:
    grouped = matches(text, _GROUPED.format(mark, f"([{decimal}][0-9]*)?"))
    return pc.if_else(grouped, pc.replace_substring(text, mark, ""), text)
