"""HTML that is safe by construction: every string is text, unless `tag` has made it."""

import html
from collections.abc import Iterable, Sequence

from rankguard_launcher.model.text import printable


class Html(str):
    pass


def join(parts: Iterable[object]) -> Html:
    """Parts that are None or empty are left out."""
    return Html("".join(_escaped(part) for part in parts if part is not None))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """`name` may have classes, as in "div.row.wide"."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(classes)} | attributes
    pairs = (f' {key}="{_escaped(value)}"' for key, value in attributes.items() if value)
    return Html(f"<{name}{''.join(pairs)}>{join(children)}</{name}>")


def section(title: str, *children: object) -> Html:
    return tag("section", tag("h2", title), *children)


def folded(summary: object, *children: object, is_open: bool = False) -> Html:
    return tag("details", tag("summary", summary), *children, open="open" * is_open)


def table(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("tr", *(tag("th", title) for title in titles))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div.scrolls", tag("table", tag("thead", head), tag("tbody", *body)))


def long_table(titles: Sequence[str], rows: Sequence[Sequence[object]], rest: str) -> Html:
    """Its first rows, and the others folded away under the words `rest`."""
    shown, others = (rows, rows[:0]) if len(rows) <= 8 else (rows[:5], rows[5:])
    more = folded(f"{len(others)} {rest}", table(titles, others)) if others else None
    return join([table(titles, shown), more])


def legend(meanings: dict[str, str]) -> Html:
    """The words for each class of colour."""
    keys = (tag("span", tag(f"i.{kind}"), words) for kind, words in meanings.items())
    return tag("p.legend", *keys)


def _escaped(value: object) -> str:
    if isinstance(value, Html):
        return value
    return html.escape("\n".join(map(printable, str(value).split("\n"))))
