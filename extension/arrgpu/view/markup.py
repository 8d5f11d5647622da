"""HTML and SVG in which all text is escaped unless this module made it, and numbers for people."""

import html
from collections.abc import Iterable, Sequence
from typing import Any

_KERNEL_HUES = 6


class Html(str):
    """Finished markup. Any other string is text, and is escaped on its way into an element."""

    __slots__ = ()


def join(*parts: Any) -> Html:
    """A part is markup, text, a number, or an iterable of parts. None and False leave no trace."""
    pieces: list[str] = []
    for part in parts:
        if isinstance(part, Html):
            pieces.append(part)
        elif isinstance(part, str | int | float) and part is not False:
            pieces.append(html.escape(str(part), quote=False))
        elif part:
            pieces.append(join(*part))
    return Html("".join(pieces))


def tag(selector: str, /, *children: Any, **attributes: Any) -> Html:
    """An element: `tag("p.note.warning", text, aria_label=...)`."""
    name, _, classes = selector.partition(".")
    if classes := classes.replace(".", " ").strip():
        attributes = {"class": classes, **attributes}
    spelled = "".join(
        f" {key.replace('_', '-')}='{_attribute(value)}'"
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{spelled}>{join(*children)}</{name}>")


def _attribute(value: Any) -> str:
    return f"{round(value, 1):g}" if isinstance(value, float) else html.escape(str(value))


def svg(width: float, height: float, description: str, *children: Any) -> Html:
    """A picture that shrinks a little to fit, and then scrolls.

    Sanitisers drop SVG but keep its words, so it is hidden until the style sheet shows it.
    """
    picture = tag(
        "svg",
        *children,
        viewBox=f"0 0 {width:.0f} {height:.0f}",
        style=f"max-width:{width / 12:.1f}em;min-width:{width / 20:.1f}em",
        role="img",
        aria_label=description,
    )
    return tag("div.picture", picture, style="display:none")


def heading(text: str, remark: Any = None) -> Html:
    return tag("div.heading", tag("b", text), remark and [" ", tag("span", remark)])


def note(*text: Any) -> Html:
    return tag("p.note", *text)


def warning(*text: Any) -> Html:
    return tag("p.warning", "▲ ", *text)


def figures(*pairs: tuple[str, Any] | None) -> Html:
    """A row of values, each with its label."""
    tiles = [tag("div", tag("span", pair[0]), " ", tag("b", pair[1])) for pair in pairs if pair]
    return tag("div.figures", tiles)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], kind: str = "") -> Html:
    body = [tag("tr", [tag("td", cell) for cell in row]) for row in rows]
    head = tag("tr", [tag("th", title, scope="col") for title in header])
    return tag("div.wide", tag(f"table.{kind}", head, body))


def hue(number: int) -> str:
    """The class that gives a kernel its colour."""
    return f"h{(number - 1) % _KERNEL_HUES}"


def meter(share: float, kind: str = "") -> Html:
    return tag(f"span.meter.{kind}", tag("span", style=f"width:{min(share, 1):.1%}"))


def progress(text: str, done: int | None = None, total: int = 1) -> Html:
    return tag("p.note", tag("progress", value=done, max=total), " ", text, role="status")


def plural(count: int, noun: str, several: str = "") -> str:
    return f"{count:,} {noun if count == 1 else several or noun + 's'}"


def duration(seconds: float) -> str:
    return _scaled(seconds * 1e9, ("ns", "µs", "ms", "s"))


def size(nbytes: float) -> str:
    return _scaled(nbytes, ("B", "kB", "MB", "GB", "TB"))


def count(number: float) -> str:
    return f"{number:,.0f}" if number < 10_000 else _scaled(number, ("", "k", "M", "G"), "")


def ratio(value: float) -> str:
    return f"{value:,.0f}×" if value >= 10 else f"{value:.2g}×"


def _scaled(value: float, units: Sequence[str], gap: str = " ") -> str:
    step = 0
    while value >= 999.5 and step < len(units) - 1:
        value, step = value / 1000, step + 1
    return f"{value:.3g}{gap}{units[step]}" if value < 999.5 else f"{value:,.0f}{gap}{units[step]}"


def shorten(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"
