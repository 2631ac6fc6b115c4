"""Charts: SVG images that a page can hold inline, and figures for a notebook."""

import base64
import collections
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mmpo_jax.kernels import Forest, segment_mask

if TYPE_CHECKING:
    from matplotlib.figure import Figure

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
    grouped = {name: _by_x(points) for name, points in lines.items()}
    grouped = {name: values for name, values in grouped.items() if values}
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
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return Chart(title, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode())


def _by_x(points: Points) -> dict[float, list[float]]:
    values = collections.defaultdict(list)
    for x, y in points:
        if y is not None:
            values[x].append(y)
    return dict(sorted(values.items()))


def plot_metrics(rows: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> "Figure":
    """A figure with a panel for each of `keys` in the `rows` of metrics.jsonl, and a line for each variant."""
    from matplotlib.figure import Figure

    label = " (generated data)" if any(row.get("generated_data") for row in rows) else ""
    figure = Figure((4 * len(keys), 3), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        lines = collections.defaultdict[str, dict[int, float]](dict)
        for row in rows:
            if row.get(key) is not None:
                lines[row.get("method", "")][row["warm_step" if key.startswith("warm_start/") else "step"]] = row[key]
        for name, points in lines.items():
            axes.plot(list(points), list(points.values()), marker="o", markersize=3, label=name)
        axes.set(title=key + label, xlabel="step")
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.2)
        if any(lines):
            axes.legend(frameon=False)
    return figure


def plot_forest(forest: Forest, name: Callable[[int], str] = str) -> "Figure":
    """The folded calls as a tree, beside their attention mask. `name` spells a token."""
    from matplotlib.figure import Figure

    figure = Figure((11, 4.5), layout="constrained")
    tree, mask = figure.subplots(1, 2, width_ratios=(3, 2))
    names, depths = [name(token) for token in forest.tokens.tolist()], forest.positions
    branches = np.cumsum(np.diff(depths, prepend=-1) != 1)
    for slots in forest.slots:
        tree.plot(depths[slots], branches[slots], color="0.6")
    for text, depth, branch in zip(names, depths, branches, strict=True):
        box = {"boxstyle": "round", "facecolor": f"C{branch % 10}", "edgecolor": "none"}
        tree.text(depth, branch, text, ha="center", va="center", color="white", bbox=box, parse_math=False)
    tree.set(xlabel="position", yticks=[], ylim=(branches[-1] + 0.5, -0.5), title="Each edit starts a branch")
    tree.margins(x=0.1)
    mask.imshow(segment_mask(jnp.asarray(forest.subtree_end)), cmap="Greys")
    mask.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
    mask.set_yticks(range(len(names)), names, parse_math=False)
    mask.set_title("What each token sees")
    return figure
