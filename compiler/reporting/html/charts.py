"""Renders SVG charts with labeled axes, and the inline bars of tables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from compiler.quantization.accuracy import Accuracy
from compiler.reporting.formatting import format_duration
from compiler.reporting.html.markup import Html, create_element
from targets.cost import PlanEstimate

_WIDTH, _HEIGHT = 540, 176  # SVG user units, as are the edges of the plot area
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 530, 24, 140
_MIN_BAR_HEIGHT = 0.1
_MIN_SPACED_BAR_WIDTH = 2.5  # gaps between narrower bars only blur them


@dataclass(frozen=True)
class Axis:
    """A linear axis from the first to the last of `ticks`."""

    title: str
    ticks: Sequence[float]

    @classmethod
    def from_range(cls, title: str, low: float, high: float, *, min_step: float = 0) -> Self:
        """Return an axis that includes `low` and `high`, with a tick step of 1, 2 or 5 times a power of ten."""
        min_step = max((high - low or abs(high) or 1) / 5, min_step)
        magnitude = 10 ** math.floor(math.log10(min_step))
        step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)
        first = math.floor(low / step)
        return cls(title, [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)])

    def normalize_value(self, value: float) -> float:
        """Return the position of `value` as a fraction of the axis length."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


@dataclass(frozen=True)
class Chart:
    """A plot area. `project_x` and `project_y` convert data values to the coordinates of the marks in it."""

    x_axis: Axis
    y_axis: Axis

    def project_x(self, value: float) -> float:
        return _LEFT + self.x_axis.normalize_value(value) * (_RIGHT - _LEFT)

    def project_y(self, value: float) -> float:
        return _BOTTOM + self.y_axis.normalize_value(value) * (_TOP - _BOTTOM)

    def render_svg(self, *marks: object) -> Html:
        """Return the chart with its grid lines, tick labels and axis titles, and the SVG elements `marks`."""
        y_ticks = {self.project_y(tick): f"{tick:,.6g}" for tick in self.y_axis.ticks}
        x_ticks = {self.project_x(tick): f"{tick:,.6g}" for tick in self.x_axis.ticks}
        axis_path = f"M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" + "".join(f"M{x:.1f} {_BOTTOM}v4" for x in x_ticks)
        return create_element(
            "svg.chart",
            create_element("path.grid", d="".join(f"M{_LEFT} {y:.1f}H{_RIGHT}" for y in y_ticks)),
            create_element("path.axis", d=axis_path),
            marks,
            (_render_label(text, _LEFT - 6, y + 4, "end") for y, text in y_ticks.items()),
            (_render_label(text, x, _BOTTOM + 16, "middle") for x, text in x_ticks.items()),
            _render_label(self.y_axis.title, 0, 11, "start"),
            _render_label(self.x_axis.title, (_LEFT + _RIGHT) / 2, _HEIGHT - 4, "middle"),
            viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
            role="img",
            aria_label=f"{self.y_axis.title} by {self.x_axis.title}",
        )


def render_latency_charts(estimates: Sequence[PlanEstimate]) -> list[Html]:
    """Return a bar chart of the layer latencies for each of `estimates`. All charts have the same axes."""
    max_us = max((layer.microseconds for estimate in estimates for layer in estimate.layers), default=0)
    unit, unit_us = ("ms", 1000) if max_us >= 1000 else ("µs", 1)
    layer_count = max(len(estimate.layers) for estimate in estimates)
    chart = Chart(
        Axis.from_range("layer index", 0, layer_count, min_step=1),
        Axis.from_range(f"latency ({unit})", 0, max_us / unit_us),
    )
    return [_render_latency_chart(chart, estimate, unit_us) for estimate in estimates]


def render_accuracy_chart(accuracy: Accuracy) -> Html:
    """Return the score and the latency of each step of the search, with a line through the accepted ones."""
    steps = [step for step in accuracy.steps if math.isfinite(step.score + step.microseconds)]
    latencies, scores = [step.microseconds for step in steps] or [0], [step.score for step in steps] or [0]
    chart = Chart(
        Axis.from_range("estimated latency (µs)", min(latencies), max(latencies)),
        Axis.from_range(accuracy.metric, min(scores), max(scores), min_step=1e-5),
    )
    points = [(chart.project_x(step.microseconds), chart.project_y(step.score), step) for step in steps]
    markers = (
        create_element(
            "circle.npu0" if step.accepted else "circle.host",
            create_element("title", f"{step.name}: {step.score:.4f} at {format_duration(step.microseconds)}"),
            cx=x,
            cy=y,
            r=3,
        )
        for x, y, step in points
    )
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y, step in points if step.accepted)
    return chart.render_svg(create_element("polyline.axis", points=line), markers)


def render_fraction(value: float, maximum: float, color_class: str = "npu0") -> Html:
    """Return a horizontal bar whose length is `value` relative to `maximum`."""
    percent = 100 * value / maximum if maximum > 0 else 0
    return create_element("div.fraction", create_element(f"i.{color_class}", style=f"width:{percent:.1f}%"))


def _render_latency_chart(chart: Chart, estimate: PlanEstimate, unit_us: float) -> Html:
    pitch = chart.project_x(1) - chart.project_x(0)
    bars = (
        create_element(
            "rect.npu0" if layer.on_accelerator else "rect.host",
            create_element("title", f"{layer.op} {layer.name}: {format_duration(layer.microseconds)}"),
            x=chart.project_x(index),
            y=_BOTTOM - height,
            width=0.8 * pitch if pitch >= _MIN_SPACED_BAR_WIDTH else max(pitch, 1),
            height=height,
        )
        for index, layer in enumerate(estimate.layers)
        if (height := _BOTTOM - chart.project_y(layer.microseconds / unit_us)) > _MIN_BAR_HEIGHT
    )
    transfers = f", of which {format_duration(estimate.crossing_microseconds)} in host-device transfers"
    total = f"total {format_duration(estimate.microseconds)}" + transfers * bool(estimate.crossing_microseconds)
    return chart.render_svg(bars, _render_label(total, _RIGHT, 11, "end"))


def _render_label(text: str, x: float, y: float, anchor: str) -> Html:
    return create_element("text", text, x=x, y=y, text_anchor=anchor)
