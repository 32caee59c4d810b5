"""How text spells numbers. A column's marks are read as its own cells prove, never as another column's suggest."""

import re
from typing import Any

import pyarrow.compute as pc

#: What stands for a missing number.
MISSING = ("", *"NA na N/A n/a #N/A #NA <NA> NaN nan -nan NAN NULL null Null None \\N".split())  # noqa: SIM905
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
_EXPONENT_OR_UNIT = "([eE][-+]?[0-9]+|.?[%€])"
_OTHER_MARK = {".": ",", ",": "."}

matches = pc.match_substring_regex


def characters(text: Any) -> bytes:
    """Searching these is far cheaper than any step that goes cell by cell."""
    return bytes(text.buffers()[2] or b"")


def is_number(value: str) -> bool:
    return bool(re.match(NUMERIC, value)) and not re.match(NOT_NUMERIC, value)


def has_decimal_comma(text: Any, sep: str) -> bool:
    """Between commas, "1,2" may be a list, so there it takes a point between thousands, an exponent or a unit."""
    number = rf"(\.[0-9]{{3}}){'+' if sep == ',' else '*'},[0-9]+{_EXPONENT_OR_UNIT}?|,[0-9]+{_EXPONENT_OR_UNIT}"
    return b"," in characters(text) and matches(text, rf"^\W*[0-9]+({number}) *$").true_count > 0


class Spelling:
    """What is known so far of one column of one text file."""

    def __init__(self, decimal: str | None, sep: str) -> None:
        #: The decimal mark, and whether the other mark or a space sets off thousands, as the user or a cell settles.
        self.decimal, self.grouped = decimal, decimal is not None
        #: Between commas, "1,2" is as likely a list as a number. In a table that may come from a country of decimal
        #: commas, 1.234 may be a whole number. Doubt only ever leads to an error.
        self.doubts_comma, self.doubts_point = sep == ",", sep == ";"

    def respell(self, text: Any) -> Any:
        """Numbers as Arrow reads them. A cell with a mark that is not settled comes back as no number."""
        present = characters(text).decode(errors="ignore")
        if "\u2212" in present or ("+" in present and pc.starts_with(text, "+").true_count):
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

    def _learn(self, text: Any, present: str) -> None:
        marks = [mark for mark in ".," if mark in present]
        mixed = len([mark for mark in "., " if mark in present]) > 1
        for mark in marks if mixed and not self.grouped else ():
            with_both = _GROUPED.format(_OTHER_MARK[mark] + " ", f"[{mark}][0-9]+")
            if self.decimal in (None, mark) and matches(text, with_both).true_count:
                self.decimal, self.grouped = mark, True
        # A point needs proof only where it is doubted. A comma always does, and none counts where it is doubted.
        if self.decimal is None and "." in marks and (not self.doubts_point or _sets_off_decimals(text, ".")):
            self.decimal = "."
        if self.decimal is None and "," in marks and not self.doubts_comma and _sets_off_decimals(text, ","):
            self.decimal = ","


def _sets_off_decimals(text: Any, mark: str) -> bool:
    marked = text.filter(matches(text, f"^-?([0-9]+[{mark}][0-9]*|[{mark}][0-9]+)([eE][-+]?[0-9]+)?$"))
    return bool(matches(marked, _GROUPED.format(mark, "")).false_count)


def _join_digits(text: Any, mark: str, decimal: str) -> Any:
    grouped = matches(text, _GROUPED.format(mark, f"([{decimal}][0-9]*)?"))
    return pc.if_else(grouped, pc.replace_substring(text, mark, ""), text)
