"""Draw docs/headline.svg from the README's table of speed-ups."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PICTURE = ROOT / "docs/headline.svg"


def speed_ups() -> dict[str, float]:
    rows = re.findall(r"(?m)^\| (.+?) \| (.+?) \| ([\d.]+)x \|", (ROOT / "README.md").read_text("utf-8"))
    return {f"{task}, against {peer}".replace("`", ""): float(ratio) for task, peer, ratio in rows}


def main() -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    ratios = speed_ups()
    figure, axes = pyplot.subplots(figsize=(4, 0.3 * len(ratios)))
    colours = ["#2b6cb0" if each >= 1 else "#a0aec0" for each in ratios.values()]
    axes.bar_label(axes.barh([*ratios], [*ratios.values()], color=colours), fmt="%gx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Speed, where the peer's is 1")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PICTURE, bbox_inches="tight", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


if __name__ == "__main__":
    main()
