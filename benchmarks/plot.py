"""Draws the training feed's rates from their table in docs/performance.md, so that the two cannot disagree."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
MACHINES = "B1", "B2"


def table() -> list[dict[str, str]]:
    page = (DOCS / "performance.md").read_text()
    lines = page[page.index("| Frames a second |") :].partition("\n\n")[0].splitlines()
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(["feed", *head[1:]], row, strict=True)) for row in rows]


def main() -> None:
    rows, figure = table(), Figure((10, 3.4), layout="constrained")
    names = [row["feed"] for row in rows]
    colors = ["tab:blue" if name.startswith("gtpipe") else "tab:gray" for name in names]
    for machine, axes in zip(MACHINES, figure.subplots(1, len(MACHINES), sharex=True, sharey=True), strict=True):
        rates = [int(row[machine].partition(":")[0].replace(",", "")) for row in rows]
        axes.bar_label(axes.barh(names, rates, color=colors), fmt="{:,.0f}", padding=3)
        axes.set(title=machine, xlabel="Frames a second", xmargin=0.2, ylim=(len(rows) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images" / "feed_rates.png")


if __name__ == "__main__":
    main()
