"""The text of a CSV or TSV file -> rows. No cell is made a number, so `007` and `NA` stay as they are."""

import ast
import csv
import json
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from twogrpo.errors import UserError
from twogrpo.problems.columns import ANSWERS, PROMPTS, SIDES, fold, places

log = logging.getLogger("twogrpo")

HEADER_WITHIN = 30  # lines
NESTED = ("reward_model", "extra_info")

MESSAGES_AS_TEXT = re.compile(r"""\[\{["'](?:role|content)["']:|\[?\{["']from["']: ["'](?:human|gpt|system)["']""")
_LIST_OF_TEXTS_OR_OBJECTS = re.compile(r"""\[\s*\{?\s*["']""")  # but not the interval [1, 2]
# 12,5 and 1.234,5; an accountant's (12) and 12-. The grader would take none of them for the number that was meant.
_SPREADSHEET_NUMBER = re.compile(r"-?\d[\d.\s]*,\d+%?|\(\d[\d.]*\)|\d[\d.]*-")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_TOTALS = ("total", "total:", "totals", "grand total", "subtotal")


def table_rows(text: str, name: str, tabs: bool, named_columns: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    csv.field_size_limit(2**31 - 1)
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))  # a StringIO would take four bytes a letter
    start = list(islice(lines, HEADER_WITHIN))
    if not start:
        return
    above, separator, header = _find_header(start, "\t,;|" if tabs else ",;\t|", (*PROMPTS, *ANSWERS, *named_columns))
    spaced = f"{separator} " in start[above]
    header = [column.strip() for column in header]
    named = [fold(column) for column in header if column]
    if twice := next((column for column in named if named.count(column) > 1), None):
        raise UserError(f"{name}, line {above + 1}: two columns are named {twice!r}. Rename one.")
    # Code keeps its indentation, a reply in JSON is text, and a pair's text joins its prompt as it is.
    verbatim = ("prompt", *SIDES) if named_columns == SIDES else ("completion",)
    columns = [(index, column, fold(column)) for index, column in enumerate(header) if column]
    width = columns[-1][0] + 1 if columns else 0
    answers = [place.key for place in places(tuple(header), (*named_columns, *ANSWERS))]

    reader = csv.reader(chain(start[above + 1 :], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    next_line = above + 2
    try:
        for cells in reader:
            line, next_line = next_line, above + 2 + reader.line_num
            if cells == header or not any(map(str.strip, cells)):  # files that were joined repeat their header
                continue
            if cells[0].strip().lower() in _TOTALS:
                log.warning("%s, line %d: a row of totals is no problem, so it is left out.", name, line)
                continue
            if len(cells) < width:
                cells += [""] * (width - len(cells))
            elif len(cells) > width and "".join(cells[width:]).strip():
                raise UserError(
                    f"{name}, line {line}: {len(cells)} cells, but line {above + 1} names {width} columns, {header}. "
                    f'Put "double quotes" around each cell that holds a {separator!r}, and name every column.'
                )
            row = {column: _value(cells[index], folded, verbatim) for index, column, folded in columns}
            if answers and _is_ambiguous(answer := str(row[answers[0]]), separator):
                log.warning(
                    "%s, line %d: the answer %r is read as typed, and so are any others like it. "
                    "If it has a decimal comma or is a negative number, write it as 12.5 or -12.",
                    *(name, line, answer),
                )
                answers = []
            yield line, row
    except csv.Error as error:
        raise UserError(
            f"{name}, line {next_line}: a quote is out of place ({error}). "
            'Put "double quotes" around the whole cell, and write those inside it twice.'
        ) from error


def _is_ambiguous(answer: str, separator: str) -> bool:
    """Semicolons come from spreadsheets that write decimal commas, so there even 1,234 is in doubt."""
    return bool(_SPREADSHEET_NUMBER.fullmatch(answer)) and (separator == ";" or not _THOUSANDS.fullmatch(answer))


def _find_header(lines: list[str], separators: str, known: tuple[str, ...]) -> tuple[int, str, list[str]]:
    """The line and separator that give the most known columns, or else the first line with several columns."""
    readings = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for index, line in enumerate(lines)
        for separator in separators
    ]

    def rank(reading: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
        index, _, cells = reading
        filled = sum(map(bool, cells))
        return len(places(tuple(cells), known)), filled > 1, -index, len(cells)

    return max(readings, key=rank)


def _value(text: str, column: str, verbatim: tuple[str, ...]) -> Any:
    """A cell without stray spaces. Lists and objects come back from the text that pandas or `datasets` made of them."""
    if column in verbatim:
        return parsed(text) if MESSAGES_AS_TEXT.match(text) else text
    if "\n" not in text:
        text = text.strip()
    return parsed(text) if column in NESTED or ("[" in text and _LIST_OF_TEXTS_OR_OBJECTS.match(text)) else text


def parsed(text: str) -> Any:
    """The list or object that the text spells in JSON or Python, or the text itself."""
    for parse, spelled in ((json.loads, lambda _: text), (ast.literal_eval, repr)):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError):
            continue
        if isinstance(value, list | dict) and spelled(value) == text:  # NumPy's ['a' 'b'] would be read as ['ab']
            return value
    return text
