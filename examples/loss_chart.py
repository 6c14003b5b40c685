"""Loss against step, as an SVG that is written directly."""

import math
from collections.abc import Mapping, Sequence
from html import escape

# The second line is drawn thinner, so that the first shows under it where they agree.
_PENS = ('stroke="#0072b2" stroke-width="3"', 'stroke="#e69f00" stroke-width="1.2"')
_WIDTH, _HEIGHT = 640, 360
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, _WIDTH - 20, 40, _HEIGHT - 44
_MOST_INTERVALS = 6


def loss_chart(title: str, curves: Mapping[str, Sequence[float]]) -> str:
    """Takes two curves by name. Steps count from one."""
    for name, losses in curves.items():
        if not all(map(math.isfinite, losses)):
            raise ValueError(f"the loss in {name} did not stay finite, so it cannot be plotted")
    steps, levels = _ticks(max(map(len, curves.values()))), _ticks(max(map(max, curves.values())))

    def x(step: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * step / steps[-1]

    def y(loss: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * loss / levels[-1]

    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>', _text(_LEFT, 18, f"Loss: {title}", "start")]
    for level in levels:
        parts += [_line([(_LEFT, y(level)), (_RIGHT, y(level))], 'stroke="#ddd"')]
        parts += [_text(_LEFT - 8, y(level), f"{level:g}", "end")]
    parts += [_text(x(step), _BOTTOM + 14, f"{step:g}", "middle") for step in steps]
    parts += [_text((_LEFT + _RIGHT) / 2, _BOTTOM + 32, "step", "middle")]
    for place, ((name, losses), pen) in enumerate(zip(curves.items(), _PENS, strict=True)):
        parts += [_line([(x(step), y(loss)) for step, loss in enumerate(losses, start=1)], pen)]
        left = _RIGHT - 190 + 90 * place
        parts += [_line([(left, 18), (left + 24, 18)], pen), _text(left + 30, 18, name, "start")]

    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, *parts, "</svg>\n"])


def _ticks(end: float) -> list[float]:
    """Round whole numbers, from zero to `end` or just past it."""
    least = max(end / _MOST_INTERVALS, 1)
    interval = min(each for digit in (1, 2, 5, 10) if (each := digit * 10 ** int(math.log10(least))) >= least)
    return [index * interval for index in range(math.ceil(max(end, 1) / interval) + 1)]


def _line(points: Sequence[tuple[float, float]], pen: str) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke-linejoin="round" {pen}/>'


def _text(x: float, middle: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{middle + 4:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
