"""Builds HTML and SVG as a tree, so that text can never become markup."""

from xml.etree.ElementTree import Element, tostring

from raydata_stats.report.formatting import printable
from raydata_stats.report.tables import Table


def el(tag: str, *children: Element | str, **attributes: str | float) -> Element:
    """An element. In an attribute's name, `class_` stands for `class` and `text_anchor` for `text-anchor`."""
    element = Element(tag)
    for name, value in attributes.items():
        text = printable(value) if isinstance(value, str) else f"{value:.6g}"
        element.set(name.rstrip("_").replace("_", "-"), text)
    for child in children:
        if not isinstance(child, str):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        else:
            element.text = (element.text or "") + printable(child)
    return element


def table(figures: Table) -> Element:
    def row(tag: str, cells: list[str]) -> Element:
        first = el(tag, cells[0], style="text-align:left;white-space:pre-wrap")
        return el("tr", first, *(el(tag, cell) for cell in cells[1:]))

    body = (row("td", cells) for cells in figures.rows)
    return el("table", el("thead", row("th", figures.header)), el("tbody", *body))


def html(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
