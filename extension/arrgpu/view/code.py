"""Listings: highlighted lines that light up together when they come from one line of the cell.

A row has the class `l7` for each line 7 that it is linked to, and `linking` writes the CSS that
does the rest. One regular expression a language finds the tokens: Pygments needs 100 ms to set up
its CUDA and Python lexers, which is three times what the whole view may take.
"""

import keyword
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from html import escape
from typing import Any

from arrgpu.view.markup import Html, join, plural, shorten, tag

_LONGEST_LINE = 400
_NEVER_WRAPPED = 36  # Characters. The rest of a longer line hangs below its indent.
_MOST_ROWS = 3000
_QUOTED = r"\"(?:[^\"\\]|\\.)*\"|'(?:[^'\\]|\\.)*'"
_CUDA_WORDS = """
alignas asm auto bool break case char const constexpr continue do double else extern false float for
if inline int long namespace return short sizeof static struct switch template class true typedef
typename unsigned using void volatile while __device__ __global__ __shared__ __restrict__"""
_IR_WORDS = "def return alloc view loop while carrying next if else yield check from by at pass"


def _any_of(words: str) -> str:
    return rf"\b(?:{'|'.join(words.split())})\b"


# By language: comments, keywords, and the words that say where the parallelism or the cost is.
_LANGUAGES = {
    "python": (r"#.*", _any_of(" ".join(keyword.kwlist)), r"(?<=\.)\w+(?=\()"),
    "ir": (r"#.*", _any_of(_IR_WORDS), _any_of("sweep fold scan accumulate scatter")),
    "cuda": (
        r"//.*|/\*.*?\*/",
        rf"#\w+|{_any_of(_CUDA_WORDS)}",
        r"\b(?:(?:thread|block|grid)(?:Idx|Dim)|__sync\w+|__\w+_sync|__threadfence\w*|atomic\w+)",
    ),
    "ptx": (
        r"//.*",
        r"(?<![\w%])\.[a-z]\w*|(?<=^  )[a-z][\w.:]*",
        r"\b(?:ld|st|atom|red|bar|barrier|shfl|vote|fence)\.(?!param)[\w.:]+",
    ),
    "llvm": (r";.*", r"(?:(?<== )|(?<=^  )|^)[a-z]\w*", r"<\d+ x \w+>"),
    "assembly": (r"(?:# |//).*", r"(?<=^  )[a-z.][\w.]*", r"%?\b[xyz]mm\d+"),
}


@dataclass
class Row:
    """`lead` stands between the number and the code, and `aside` after the code."""

    text: str
    number: int | str = ""
    links: tuple[int, ...] = ()
    kind: str = ""
    lead: Any = None
    aside: Any = None


def _pattern(comment: str, word: str, stressed: str) -> re.Pattern[str]:
    number = r"(?<![\w%$.])\d[\w.]*"
    return re.compile(f"(?P<c>{comment})|(?P<v>{_QUOTED}|{number})|(?P<p>{stressed})|(?P<k>{word})")


_TOKENS = {language: _pattern(*parts) for language, parts in _LANGUAGES.items()}


@lru_cache(maxsize=4096)
def highlighted(line: str, language: str) -> Html:
    pieces, end = [], 0
    for token in _TOKENS[language].finditer(line):
        plain, word = escape(line[end : token.start()], False), escape(token[0], False)
        pieces.append(f"{plain}<span class={token.lastgroup}>{word}</span>")
        end = token.end()
    return Html("".join(pieces) + escape(line[end:], False))


def lines_of(text: str) -> list[str]:
    """As compilers count them: `str.splitlines` also breaks at form feeds and the like."""
    return re.split(r"\r\n?|\n", text.rstrip())


def link_classes(links: Iterable[int]) -> str:
    return "".join(f".l{link}" for link in links)


def listing(rows: Sequence[Row], language: str, label: str, most: int = _MOST_ROWS) -> Html:
    """The keyboard stops once at each run of rows that have the same links."""
    shown, previous, seen = [], None, set[int]()
    for row in rows[:most]:
        text = shorten(row.text.replace("\t", "  "), _LONGEST_LINE)
        indent = len(text) - len(text.lstrip())
        hanging = f" style=--indent:{indent}" if indent and len(text) > _NEVER_WRAPPED else ""
        code = f"<span{hanging}>{highlighted(text, language)}</span>"
        classes = f"r {row.kind}".strip() + link_classes(row.links).replace(".", " ")
        classes += " first" * (not seen.issuperset(row.links))
        seen.update(row.links)
        stop = " tabindex=0" if row.links and row.links != previous else ""
        lead, aside = join(row.lead), join(row.aside)
        shown.append(
            f"<span class='{classes}'{stop}><i>{row.number} </i>{lead}{code}{aside}\n</span>"
        )
        previous = row.links
    if len(rows) > most:
        shown.append(tag("span.r.gap", f"… and {plural(len(rows) - most, 'more line')}"))
    return tag("pre.code", Html("".join(shown)), aria_label=label, role="group")


def linking(*markup: str) -> Html:
    """The style that lights all of a line's rows while one is pointed at or has the focus."""
    links = sorted({int(n) for part in markup for n in re.findall(r"[ ']l(\d+)(?=[ '])", part)})
    selectors = ",".join(f".ak:has(.l{n}:is(:hover,:focus)) .l{n}" for n in links)
    return Html(f"<style>{selectors}{{--lit:1;--pin:sticky}}</style>" if links else "")
