"""The shared figure style, and helpers for plots of means with intervals."""

import io
import textwrap
import warnings
from collections.abc import Sequence
from itertools import product
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's colours, which are distinguishable under every common kind of colour blindness. Markers differ too.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999", "#B8A800")
_MARKERS = "osD^v<>P"
_GROUP_STYLES: tuple[dict[str, str], ...] = (
    {},
    {"linestyle": "--", "markerfacecolor": "white"},
    {"linestyle": ":", "fillstyle": "left", "markerfacecoloralt": "white"},
    {"linestyle": "-.", "fillstyle": "top", "markerfacecoloralt": "white"},
)


class NotebookFigure(Figure):
    """A matplotlib figure that a notebook shows even when pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        return render(self, "png")


def plain(text: object, width: int = 60) -> str:
    """Wrap and escape `text`, so that matplotlib does not parse dollar signs as a formula.

    Args:
        text: The name.
        width: The maximum number of characters per line.

    Returns:
        Text that is safe to draw.
    """
    lines = textwrap.wrap(str(text).replace("+", "+\N{ZERO WIDTH SPACE} "), width) or [""]
    joined = "\n".join(lines).replace("\N{ZERO WIDTH SPACE} ", "").replace("\N{ZERO WIDTH SPACE}", "")
    return (" " if joined.startswith("_") else "") + joined.replace("$", r"\$")


def panels(count: int = 1, columns: int = 2, height: float = 2.9, **shared: Any) -> tuple[Figure, list[Any]]:
    """Create a page-width figure with a grid of axes.

    Args:
        count: The number of axes.
        columns: The number of axes per row.
        height: The height of a row, in inches.
        shared: Keyword arguments for `subplots`, such as `sharey=True`.

    Returns:
        The figure, and a list of its axes.
    """
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = NotebookFigure(figsize=(7.2, rows * height + 0.5), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
        axis.tick_params(labelsize=9)
    for unused_axis in axes[count:]:
        unused_axis.remove()
    return figure, axes[:count]


def style(name: str, names: Sequence[str]) -> dict[str, Any]:
    """Return the plot style of the source `name`: black if measured, otherwise a distinct colour and marker.

    Args:
        name: A source.
        names: All the sources in the figure.

    Returns:
        Arguments for `plot`.
    """
    if name == "measured":
        return {"color": "black", "marker": "o", "zorder": 3}
    index = [other for other in names if other != "measured"].index(name)
    return {"color": COLOURS[index % len(COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}


def intervals(axis: Any, table: pd.DataFrame, x: str, series: str = "source", prefix: str = "") -> None:
    """Plot `mean` with bars from `lower` to `upper`: against numbers as lines, and against names side by side.

    If the table has a column `group`, each group has a distinct line style and marker fill.

    Args:
        axis: The matplotlib axes.
        table: Group means.
        x: The column for the horizontal axis.
        series: The column that identifies a line.
        prefix: The prefix of the columns `mean`, `lower` and `upper`.
    """
    names = list(dict.fromkeys(table[series]))
    groups = list(dict.fromkeys(table.get("group", [""])))
    numeric = pd.api.types.is_numeric_dtype(table[x])
    category_indices = {value: position for position, value in enumerate(dict.fromkeys(table[x]))}
    lines = list(product(names, groups))
    spread = 0 if table[x].is_unique else 0.4 if numeric else 0.7
    for index, (name, group) in enumerate(lines):
        rows = table[(table[series] == name) & (table.get("group", "") == group)]
        rows = rows.sort_values(x) if numeric else rows
        shift = (index - (len(lines) - 1) / 2) * spread / len(lines)
        positions = (rows[x] if numeric else rows[x].map(category_indices)).to_numpy(dtype=float) + shift
        line_style = style(name, names)
        label = name
        if len(groups) > 1:
            line_style |= _GROUP_STYLES[groups.index(group) % len(_GROUP_STYLES)]
            label = f"{name}, {group}"
        axis.vlines(
            positions, rows[f"{prefix}lower"], rows[f"{prefix}upper"], color=line_style["color"], linewidth=1, alpha=0.6
        )
        axis.plot(
            positions,
            rows[f"{prefix}mean"],
            linewidth=1.2 * numeric,
            markersize=4,
            label=plain(label, 44),
            **line_style,
        )
    if numeric:
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    else:
        axis.set_xticks(np.arange(len(category_indices)), [plain(category, 12) for category in category_indices])
        axis.set_xlim(-0.6, len(category_indices) - 0.4)


def set_interval_scale(axis: Any, table: pd.DataFrame) -> None:
    """Make the vertical scale logarithmic if the intervals are positive and span orders of magnitude.

    Args:
        axis: The matplotlib axes.
        table: Rows with `lower` and `upper`.
    """
    if table["lower"].min() > 0 and table["upper"].max() > max(50 * table["lower"].min(), 20):
        axis.set_yscale("log")
        axis.yaxis.set_major_formatter("{x:g}")


def session_axis(axis: Any, table: pd.DataFrame, x: str = "unit") -> None:
    """Label an axis of unit numbers by `session` or, if there is only one session, by epoch.

    Args:
        axis: The matplotlib axes.
        table: Rows with `session`.
        x: The column of numbers.
    """
    ticks = table[[x, "session"]].drop_duplicates(x).sort_values(x)
    session_starts = ticks.drop_duplicates("session")
    if len(session_starts) == 1 < len(ticks):
        axis.set_xlabel("Epoch")
        return
    labelled = session_starts[:: len(session_starts) // 13 + 1]
    axis.set_xticks(labelled[x].to_numpy(dtype=float), [plain(session, 10) for session in labelled["session"]])
    if len(session_starts) < len(ticks) <= 30:  # More minor ticks overlap, and are slow to draw.
        axis.set_xticks(ticks[x].to_numpy(dtype=float), minor=True)
    axis.set_xlabel("Session" if len(ticks) == len(session_starts) else "Session, by epoch")


def zero_line(axis: Any) -> None:
    """Draw a faint line at zero.

    Args:
        axis: The matplotlib axes.
    """
    axis.axhline(0, color="#bbbbbb", linewidth=0.8, zorder=0)


def legend(figure: Figure, axes: Sequence[Any] = ()) -> Figure:
    """Add one legend below `figure`.

    Args:
        figure: The figure.
        axes: The axes whose labels to list. Defaults to all axes.

    Returns:
        The figure.
    """
    entries = {
        label: handle
        for axis in axes or figure.axes
        for handle, label in zip(*axis.get_legend_handles_labels(), strict=True)
    }
    max_label_length = max(map(len, entries), default=0)
    columns = 2 if max_label_length > 18 else 4 if max_label_length > 10 else 5
    figure.set_figheight(figure.get_figheight() + 0.24 * -(-len(entries) // columns))
    if entries:
        figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)
    return figure


def render(figure: Figure, format: str) -> bytes:
    """Serialise `figure` deterministically. Text is stored as text, so it can be edited and searched.

    Args:
        figure: The figure.
        format: `svg`, `pdf` or `png`.

    Returns:
        The file's contents.
    """
    buffer = io.BytesIO()
    metadata = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(format)
    with (
        warnings.catch_warnings(),
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "trialwise", "pdf.fonttype": 42}),
    ):
        if format == "svg":  # The viewer supplies the glyphs.
            warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=format, metadata=metadata, dpi=150)
    return buffer.getvalue()
