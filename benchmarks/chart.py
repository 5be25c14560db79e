"""Ratios beside their targets, as a bar chart in SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

# With no background, and only colours of middling lightness, it suits light and dark pages alike.
_INK, _COLOURS = "#777f89", ("#2f81f7", "#d9730d")
_WIDTH, _LEFT, _RIGHT, _TOP = 720, 200, 660, 64
_BAR, _GAP = 16, 14


class Group(NamedTuple):
    title: str
    target: float
    ratios: Sequence[float]
    """One for each series."""


def bars(title: str, series: Sequence[str], groups: Sequence[Group]) -> str:
    """The scale is logarithmic, from 1x."""
    decades = math.ceil(math.log10(max(max(10, group.target, *group.ratios) for group in groups)))
    pitch = len(series) * _BAR + _GAP
    bottom = _TOP + len(groups) * pitch

    def x_of(ratio: float) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * max(math.log10(ratio), 0) / decades)

    parts = [_text(0, 16, title, 'font-weight="bold"'), *_legend(series)]
    for ratio in (10**n for n in range(decades + 1)):
        parts.append(f'<path d="M{x_of(ratio)} {_TOP - 6}V{bottom}" stroke="{_INK}" opacity=".3"/>')
        parts.append(_text(x_of(ratio), bottom + 15, f"{ratio:,}x", 'text-anchor="middle"'))
    for row, group in enumerate(groups):
        top, height, goal = _TOP + row * pitch, pitch - _GAP, x_of(group.target)
        parts.append(_text(_LEFT - 10, top + height // 2 + 4, group.title, 'text-anchor="end"'))
        for n, ratio in enumerate(group.ratios):
            y, end = top + n * _BAR, x_of(ratio)
            parts.append(_box(_LEFT, y, end - _LEFT, _BAR - 2, _COLOURS[n]))
            words = f"{ratio:.{0 if ratio >= 100 else 1}f}x"
            words += "" if ratio >= group.target else f", short of {group.target}x"
            parts.append(_text(max(end, goal) + 8, y + 11, words))
        parts.append(_box(goal - 1, top - 4, 3, height + 6, _INK))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{bottom + 22}" '
        f'viewBox="0 0 {_WIDTH} {bottom + 22}" font-family="sans-serif" font-size="13" '
        f'fill="{_INK}" role="img">\n<title>{escape(title)}</title>\n'
        + "\n".join([*parts, "</svg>\n"])
    )


def _legend(series: Sequence[str]) -> Iterator[str]:
    for n, name in enumerate([*series, "Target"]):
        x = _LEFT + 120 * n
        yield _box(x, 32, 12, 12, _COLOURS[n]) if name in series else _box(x + 9, 29, 3, 18, _INK)
        yield _text(x + 18, 43, name)


def _box(x: int, y: int, width: int, height: int, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>'


def _text(x: int, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'
