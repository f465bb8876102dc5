"""Show the results as a table and as a chart."""

from pathlib import Path

from matplotlib.figure import Figure

from burnish.system import markdown

COLUMNS = {
    "workload": ("workload", ""),
    "speedup": ("times the fastest peer", ".2f"),
    "fastest_peer": ("fastest peer", ""),
    "speedup_over_shipped": ("times TRL or Transformers as shipped", ".1f"),
    "memory_ratio": ("memory ratio", ".2f"),
    "gradient_error": ("gradient error", ".1e"),
    "plain_gradient_error": ("TRL's gradient error", ".1e"),
    "share_of_peak": ("share of peak", ".0%"),
    "burnish_start_up": ("start-up, s", ".1f"),
    "peer_start_up": ("the peer's start-up, s", ".1f"),
}


def table(results: list[dict]) -> str:
    rows = [
        ["" if one.get(key) is None else format(one[key], style) for key, (_, style) in COLUMNS.items()]
        for one in results
    ]
    return markdown.table([title for title, _ in COLUMNS.values()], rows)


def draw(results: list[dict], file: Path) -> None:
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    for offset, key, label, colour in (
        (-0.2, "speedup", "the fastest peer, with burnish's process settings", "tab:blue"),
        (0.2, "speedup_over_shipped", "TRL or Transformers as shipped", "lightgrey"),
    ):
        ratios = {place + offset: one[key] for place, one in enumerate(results) if one.get(key)}
        bars = axes.barh(list(ratios), list(ratios.values()), 0.4, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(results)), [one["workload"] for one in results])
    axes.invert_yaxis()
    axes.set_xlabel("how many times as fast burnish is")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(file, dpi=110)
