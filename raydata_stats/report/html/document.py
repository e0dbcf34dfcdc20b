"""What the report and the comparison have in common."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

from raydata_stats.report import markup
from raydata_stats.report.html.style import STYLE
from raydata_stats.report.markup import el


class Page(str):
    """A whole HTML document. A notebook shows it in a frame, so that its styles reach nothing else."""

    def _repr_html_(self) -> str:
        frame = Element("iframe", srcdoc=str(self), sandbox="", style="width:100%;height:720px;border:0")
        return markup.html(frame)


def document(title: str, kind: str, sections: Iterable[Element]) -> Page:
    style = Element("style")
    style.text = STYLE
    head = el(
        "head",
        el("meta", charset="utf-8"),
        el("meta", name="viewport", content="width=device-width, initial-scale=1"),
        el(
            "meta",
            http_equiv="Content-Security-Policy",
            content="default-src 'none'; style-src 'unsafe-inline'",
        ),
        el("title", f"{title}: {kind}"),
        style,
    )
    main = el("main", el("h1", title, el("small", kind)), *sections)
    return Page(f"<!DOCTYPE html>\n{markup.html(el('html', head, el('body', main), lang='en'))}\n")


def section(title: str, hint: str, *content: Element) -> Element:
    return el("section", el("h3", title), el("p", hint, class_="hint"), *content)


def scrollable(content: Element) -> Element:
    return el("div", content, class_="wide")


def tiles(figures: dict[str, str]) -> Element:
    each = (el("div", el("b", value), el("span", name), class_="tile") for name, value in figures.items())
    return el("div", *each, class_="tiles")


def bar_row(name: Element, bars: list[tuple[float, str]], figure: str) -> Element:
    """Each bar has a length from 0 to 1, and a colour."""
    drawn = (el("div", style=f"width:{length:.1%};background:var(--{colour})") for length, colour in bars)
    return el("div", name, el("div", *drawn, class_="lengths"), el("span", figure), class_="row")
