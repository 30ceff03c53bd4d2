"""Draw the README's chart from the first table of docs/performance.md: python -m benchmarks.chart"""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
SHOWN = ("135m-bf16", "135m-q8_0", "1b-q8_0", "1b-q4_k_m", "1b-q4_0", "7b-q4_0")
OURS, THEIRS = "#2563eb", "#9ca3af"


def main():
    rows = {}
    for line in (DOCS / "performance.md").read_text(encoding="utf-8").splitlines():
        name, *cells = [cell.strip() for cell in line.strip("|").split("|")]
        rows.setdefault(name, cells)
    plt.rcParams.update({"svg.hashsalt": "pronk", "svg.fonttype": "none", "font.family": "sans-serif"})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for panel, title, column in zip(panels, ("Reading a prompt", "Generating"), (0, 4), strict=True):
        for y, name in enumerate(SHOWN):
            ours, theirs, ratio = rows[name][column : column + 3]
            bars = panel.barh([y - 0.2, y + 0.2], [float(ratio[:-1]), 1], 0.38, color=[OURS, THEIRS])
            panel.bar_label(bars, [f"{ratio}, {ours}", theirs], padding=3, fontsize=8)
        panel.set(title=f"{title}, tokens a second", xticks=[], xlim=(0, 1.3 * panel.get_xlim()[1]))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(SHOWN)), [name.upper().replace("-", " ") for name in SHOWN])
    panels[0].invert_yaxis()
    figure.legend(bars, ["pronk", "llama.cpp"], loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
