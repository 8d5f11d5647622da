"""CUDA source as it is written: lines that know their spans, safe names, and the header."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from arrkernel.cuda.nvrtc import primitives
from arrkernel.errors import Span
from arrkernel.ir import OPS

_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t
char32_t class compl concept const consteval constexpr constinit const_cast continue co_await
co_return co_yield decltype default delete do double dynamic_cast else enum explicit export extern
false float for friend goto if inline int long mutable namespace new noexcept not not_eq nullptr
operator or or_eq private protected public register reinterpret_cast requires restrict return short
signed sizeof static static_assert static_cast struct switch template this thread_local throw true
try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor
xor_eq assert offsetof va_arg va_copy va_end va_start linux unix defined unroll
threadIdx blockIdx blockDim gridDim warpSize min max
atomicAdd atomicMin atomicMax atomicAnd atomicOr atomicXor
shared status interrupt stopped block ticket staging"""
_WORD = re.compile(r"[A-Za-z_]\w*")
_LONGEST_NAME = 32
_LONGEST_COMMENT = 90


@cache
def _sections() -> list[tuple[frozenset[str], str, frozenset[str]]]:
    """Of each section of the header: what it defines, its text, and the words that it uses."""
    parts = (section.partition("\n") for section in primitives().split("\n//: ")[1:])
    return [(frozenset(names.split()), text, _words(text)) for names, _, text in parts]


def _words(code: str) -> frozenset[str]:
    return frozenset(_WORD.findall(re.sub(r"//.*", "", code)))


def header_for(code: str) -> str:
    """The sections of the header that `code` needs. A section uses only those before it."""
    wanted, chosen = set(_words(code)), []
    for names, text, words in reversed(_sections()):
        if names & wanted:
            wanted |= words
            chosen.append(text)
    return "\n".join(reversed(chosen))


@cache
def _reserved() -> frozenset[str]:
    spellings = " ".join(text for op in OPS.values() for text in op.cuda.values())
    functions = _WORD.findall(spellings.replace("{f}", "") + " " + spellings.replace("{f}", "f"))
    return frozenset([*_KEYWORDS.split(), *functions]).union(*(s[0] for s in _sections()))


def identifier(hint: str) -> str:
    """A Python name as a C one, which may yet be reserved: `Δt` becomes `delta_t`."""
    letters = (
        letter if letter.isascii() else f"_{unicodedata.name(letter, 'u').split()[-1].lower()}_"
        for letter in unicodedata.normalize("NFKD", hint)
        if not unicodedata.combining(letter)
    )
    name = re.sub(r"[\W_]+", "_", "".join(letters))[:_LONGEST_NAME].strip("_")
    may_be_macro = (name.isupper() and len(name) > 2) or name.startswith("cuda")
    return "v" * name[:1].isdigit() + name + "_" * may_be_macro


def _comment(span: Span) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in span.text.strip())
    if len(text) > _LONGEST_COMMENT:
        text = text[:_LONGEST_COMMENT] + "..."
    # A backslash at the end would make the next line part of the comment.
    return f"// line {span.line}: {text}".replace("*/", "* /").rstrip("\\?/ :")


class Writer:
    """The lines of a function's body. `top` holds declarations that go before all of them."""

    def __init__(self) -> None:
        self.top: list[str] = []
        self.lines: list[tuple[str, Span | None]] = []
        self.span: Span | None = None
        self._quoted: tuple[str, int] | None = None
        self._visible: set[str] = set()
        self._ever_used: set[str] = set()
        self._scopes: list[list[str]] = [[]]
        self._next_number: dict[str, int] = {}

    def name(self, hint: str, everywhere: bool = False) -> str:
        """A name that is free until the open scope ends, or else in the whole kernel."""
        stem = identifier(hint) or "t"
        taken = self._ever_used if everywhere else self._visible
        name, number = stem, self._next_number.get(stem, 2)
        while name in taken or name in _reserved():
            name, number = f"{stem}{'_' * stem[-1].isdigit()}{number}", number + 1
        if number > 10:  # Do not search a long run of names again.
            self._next_number[stem] = number
        self._visible.add(name)
        self._ever_used.add(name)
        if not everywhere:
            self._scopes[-1].append(name)
        return name

    def index_name(self, hint: str) -> str:
        return self.name(hint or next((n for n in "ijkl" if n not in self._visible), "i"))

    def line(self, text: str) -> None:
        self.lines.append(("  " * len(self._scopes) + text, self.span))

    def statement(self, text: str) -> None:
        """A line that does the user's work, under a comment if it comes from another line."""
        if self.span and (self.span.file, self.span.line) != self._quoted:
            self._quoted = self.span.file, self.span.line
            self.line(_comment(self.span))
        self.line(text)

    def gap(self) -> None:
        if self.lines and self.lines[-1][0] and not self.lines[-1][0].endswith("{"):
            self.lines.append(("", None))

    @contextmanager
    def scope(self, opening: str, closing: str = "}", pragma: str = "") -> Iterator[None]:
        if pragma:
            self.line(f"#pragma {pragma}")
        if opening == "else":
            opening = self.lines.pop()[0].strip() + " else"
        span = self.span
        self.line(f"{opening} {{".lstrip())
        self._scopes.append([])
        yield
        self._visible.difference_update(self._scopes.pop())
        self.span = span
        self.line(closing)

    @contextmanager
    def loop(
        self, ctype: str, name: str, start: str, end: str, step: str = "1", pragma: str = ""
    ) -> Iterator[None]:
        """A `for` loop, after which its counter's name is free again."""
        advance = f"{name}++" if step == "1" else f"{name} += {step}"
        with self.scope(f"for ({ctype} {name} = {start}; {name} < {end}; {advance})", "}", pragma):
            yield
        self.release(name)

    def release(self, *names: str) -> None:
        """Free names that were taken for a scope that has now ended."""
        self._scopes[-1] = [name for name in self._scopes[-1] if name not in names]
        self._visible.difference_update(names)
