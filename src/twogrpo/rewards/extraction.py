"""Find the final answer in a completion, without knowing the right one.

This runs in the trainer's process with no deadline, so no pattern may backtrack without bound.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from twogrpo.rewards.math_units import SCALES

_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{| (?P<unbraced>\d+)(?= ?\$|\.\s))")
_BRACE = re.compile(r"\\.|[{}]")
_ANSWER_LINE = re.compile(
    r"\banswer\** ?[:\uff1a]|\bfinal answer\**(?: is\b|(?=\n))"
    r"|####(?= *[-\\$(.\d])(?! *\d+[.)] +\S)",  # but not a Markdown heading such as "#### 2. Check"
    re.IGNORECASE,
)
_ANSWER_IS = re.compile(r"\banswer is\b", re.IGNORECASE)

_MATH_SPAN = (
    r"\$\$[^$]{1,500}\$\$|\\\[[\s\S]{1,500}?\\\]|\\\(.{1,500}?\\\)"
    r"|(?<!\\)\$(?:(?! )[^$\n]{1,500}(?<![ \\])| [^$\n]{1,500} )\$(?!\d)"  # but not the prices in "$5 and $6"
)
_SIGN = r"(?<![\w)])[-\u2212]\$?"
_DIGITS = r"(?<![\d^_])(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
_FRACTION_OR_POWER = r"(?: \d+)?/\d+|[eE][-+]?\d+|(?: ?(?:[x\xd7*]|\\times) ?10)?(?:\^\{?-?\d+\}?|[⁰¹²³⁴-⁹⁻]+)"
_TUPLE = r"[(\[](?!\d+(?:,\d{3})+\))-?[\d./]{1,20}(?:, ?-?[\d./]{1,20}){1,9}[)\]]"
_VALUE = re.compile(
    r"(?=[-\u2212$\\\d.(\[])"  # only saves time
    rf"(?:{_MATH_SPAN}|{_TUPLE}|(?:{_SIGN})?(?:\\[dt]?frac\{{\d+\}}\{{\d+\}}|{_DIGITS}(?:{_FRACTION_OR_POWER})?)"
    rf"(?:%| (?:{'|'.join(SCALES)})\b)?)"
)
# A formula without dollar signs, such as 2\sqrt{3} or 25π, whose last digits are not its value.
_BARE_FORMULA = (
    r"(?<![^\s=])(?!\\[(\[])[^\s$=]{0,60}?(?:\\(?:sqrt|pi|[dt]?frac)|[π√]|sqrt\(|(?<=[\d*])pi\b|\bpi(?=/))[^\s$]*"
)
_VALUE_OR_FORMULA = re.compile(f"{_BARE_FORMULA}|{_VALUE.pattern}")
_SENTENCE = re.compile(rf"(?:{_MATH_SPAN}|[^.\n]|\.(?=\S))*")
_PROSE = re.compile(
    r"(?<![\\a-z{])(?!(?:and|sqrt|sin|cos|tan|log|exp)\b)(?:[a-z]{3}|(?:i[st]|so|to|of|we|be)\b|[a-z]:)"
    r"|[\u0400-\u1fff\u3000-\ud7ff]|\n|\. ",  # other scripts, or more than one sentence
    re.IGNORECASE,
)
_OPENS_WORKING = re.compile(r"(?:to|first|let|we|step|here|the question)\b|.*:$", re.IGNORECASE)
_AFTERTHOUGHT = re.compile(r" \(|\b(?:because|since|for|after|in|when|if)\b")
_BREAKS_OFF = re.compile(r"(?:[a-z]++[ ,]++){3}[a-z]|[,:=]")  # to match the text's end, read backwards
# What stands between the members of a list or a hedge: "4 and -9", "$x = 4$, or maybe $x = 5$".
_JOINER = re.compile(
    r"[^.\n]{0,20}\bor\b[^.\n]{0,20}|(?:[\s,;/$*{}()]|\\[][(), ;]|\\q?quad|\\text|\b(?:and|or)\b|\b[a-z](?:_\w)? ?=)*",
    re.IGNORECASE,
)
_OPERATOR = r"(?:[-+*x/\u2212\xd7\xf7]|\\times|\\cdot|\\div|plus|minus|times)"
_ENDS_IN_OPERATOR = re.compile(rf"\d ?{_OPERATOR} ?$")
_SUM = re.compile(rf"(?!\d+ ?/ ?\d+$)[\d.]+(?:[ )]*{_OPERATOR}[ (]*[\d.]+)+")


class _Found(NamedTuple):
    start: int
    end: int
    content: str


def after_thinking(completion: str) -> str:
    """Nothing, where the thinking never ends."""
    text = completion.rpartition("</think>")[2]
    return "" if "<think>" in text else text


def final_answer(completion: str, *, cut_off: bool) -> str | None:
    """The answer that a completion commits to. A list or a hedge comes back with all its members."""
    text = re.sub(r"</?answer>", "\n", after_thinking(completion))
    boxes = [box for box in _boxes(text) if box.content]
    after_boxes = text[boxes[-1].end :] if boxes else text
    # The last line of a completion that was cut off may have lost digits.
    line = _sentence_after(_ANSWER_LINE, after_boxes.rpartition("\n")[0] if cut_off else after_boxes)
    if boxes and not _VALUE.fullmatch(line):
        return _last_run(text, reversed(boxes))
    if line or cut_off:
        return _value(line)
    text = text.replace("**", "").strip()
    return _value(_sentence_after(_ANSWER_IS, text) or ("" if _BREAKS_OFF.match(text[:-61:-1]) else text))


def boxed_answer(text: str) -> str | None:
    """The content of the last box, or of the last boxes where they stand in a row."""
    boxes = _boxes(text)
    return _last_run(text, reversed(boxes)) if boxes else None


def _boxes(text: str) -> list[_Found]:
    """Every outermost box, up to the first that is never closed."""
    boxes: list[_Found] = []
    while opening := _BOX.search(text, boxes[-1].end if boxes else 0):
        if opening["unbraced"]:
            boxes.append(_Found(*opening.span(), opening["unbraced"]))
            continue
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                boxes.append(_Found(opening.start(), brace.end(), text[opening.end() : brace.start()].strip(" \r\n")))
                break
        else:
            break
    return boxes


def _last_run(text: str, backwards: Iterable[_Found], is_break: Callable[[_Found, str], bool] | None = None) -> str:
    """The last thing found, as a list together with those joined to it."""
    run: list[_Found] = []
    for previous in backwards:
        gap = text[previous.end : run[-1].start] if run else ""
        if run and ((is_break and is_break(previous, gap)) or not _JOINER.fullmatch(gap)):
            break
        run.append(previous)
    return ", ".join(dict.fromkeys(member.content for member in reversed(run)))


def _is_next_step(previous: _Found, gap: str) -> bool:
    """Outside boxes, a new line or "$2x = 16$, $x = 8$" goes on with the working and lists nothing."""
    return ("\n" in gap or "=" in previous.content) and not re.search(r"\b(?:and|or)\b", gap)


def _sentence_after(marker: re.Pattern[str], text: str) -> str:
    """What follows the last marker, without the reasons given after the result. Empty if it states no result."""
    if "####" not in text and "answer" not in text.lower():  # far quicker than the markers' patterns
        return ""
    ends = [match.end() for match in marker.finditer(text)]
    match = _SENTENCE.match(text[ends[-1] :].replace("**", "").lstrip(": \t\r\n")) if ends else None
    sentence = match[0].strip() if match else ""
    if _OPENS_WORKING.match(sentence):
        return ""
    first = _VALUE.search(sentence)
    if first and _PROSE.search(sentence) and not re.search(r"\bor\b", sentence):
        afterthought = _AFTERTHOUGHT.search(sentence, first.end())
        return sentence[: afterthought.start()] if afterthought else sentence
    return sentence


def _value(text: str) -> str | None:
    """A formula or a word as a whole; of prose, the last value. A sum that is not worked out is no answer."""
    answer = text.rstrip(".!,; ")
    if _PROSE.search(text) and (last := next(earlier := _values_backwards(text), None)):
        if _ENDS_IN_OPERATOR.search(text, max(0, last.start - 12), last.start):
            return None
        answer = _last_run(text, chain([last], earlier), _is_next_step)
    last_side = answer.rstrip("?= ").rpartition("=")[2].strip("$\\()[] \n")
    return None if _SUM.fullmatch(last_side) else answer or None


def _values_backwards(text: str) -> Iterator[_Found]:
    """Line by line where no formula spans lines, because the last two lines nearly always decide."""
    end, by_line = len(text), "$$" not in text and "\\[" not in text
    while end > 0:
        start = text.rfind("\n", 0, end) + 1 if by_line else 0
        line = text[start:end]
        pattern = _VALUE_OR_FORMULA if any(sign in line for sign in ("\\", "π", "√", "sqrt", "pi")) else _VALUE
        for match in reversed(list(pattern.finditer(text, start, end))):
            if not text.endswith("not ", 0, match.start()):
                yield _Found(match.start(), match.end(), match[0].rstrip(".,;!"))
        end = start - 1
