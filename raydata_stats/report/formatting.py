"""Numbers and users' names as they are shown to a reader."""

import math


def printable(text: str) -> str:
    """Spells out control characters, so that a name can neither steer a terminal nor forge a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def figure(value: float) -> str:
    """Three significant digits, or a whole number with separators."""
    if math.isnan(value):
        return "-"
    return f"{value:,.0f}" if 99.95 <= abs(value) < 1e15 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if math.isnan(seconds):
        return "-"
    for unit, length in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= 0.9995 * length:
            return f"{figure(seconds / length)} {unit}"
    return f"{seconds * 1e9:.0f} ns" if seconds > 0 else "0 s"


def size(count: float) -> str:
    for unit, length in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= 0.9995 * length:
            return f"{figure(count / length)} {unit}"
    return f"{count:.0f} B"


def counted(count: float, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,.10g} {plural(noun)}"


def plural(noun: str) -> str:
    return noun + ("es" if noun.endswith(("ch", "ss")) else "s")


def one(noun: str) -> str:
    return f"an {noun}" if noun[0] in "aeiou" else f"a {noun}"


def times(speedup: float) -> str:
    """A speed-up, to the two digits that a prediction can bear."""
    return f"{speedup:.1f}x" if speedup < 9.95 else f"{float(f'{speedup:.2g}'):,.0f}x"
