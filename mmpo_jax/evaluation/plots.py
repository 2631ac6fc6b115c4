"""Line charts as SVG images that a page can hold inline."""

import base64
import collections
import io
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

Points = Iterable[tuple[float, float | None]]

# Labels are users' text, not formulas. The fixed salt gives the same file each time.
_STYLE = {"text.parse_math": False, "svg.hashsalt": "", "svg.fonttype": "none", "font.size": 9}


class Chart(NamedTuple):
    title: str
    uri: str


def chart(
    title: str, x_label: str, lines: Mapping[str, Points], *, log_x: bool = False, band: bool = True
) -> Chart | None:
    """Each line is the mean of its points at each x, in a band from the lowest to the highest. None with no points."""
    grouped = {name: values for name, points in lines.items() if (values := _by_x(points))}
    if not grouped:
        return None
    import matplotlib.figure  # slow to import
    import matplotlib.ticker

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = matplotlib.figure.Figure((5.2, 3.2 + 0.17 * len(grouped)), layout="constrained")
        axes, handles = figure.subplots(), []
        for values in grouped.values():
            x, (low, mean, high) = list(values), np.array([[min(y), np.mean(y), max(y)] for y in values.values()]).T
            handles += axes.plot(x, mean, marker="o" if len(x) < 30 else "", markersize=3, linewidth=1.2)
            if band:
                axes.fill_between(x, low, high, color=handles[-1].get_color(), alpha=0.15, linewidth=0)
        if log_x:
            ticks = sorted({x for values in grouped.values() for x in values})
            axes.set_xscale("log")
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.minorticks_off()
        else:
            axes.xaxis.set_major_locator(matplotlib.ticker.MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_xlabel(x_label)
        axes.grid(alpha=0.2)
        figure.legend(handles, [name[:80] for name in grouped], loc="outside lower left", frameon=False)
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())


def _by_x(points: Points) -> dict[float, list[float]]:
    values = collections.defaultdict(list)
    for x, y in points:
        if y is not None:
            values[x].append(y)
    return dict(sorted(values.items()))
