"""Writes figures into docs/benchmarks.md, and draws the chart from that page's tables."""

import html
import math
import re

from harness import ROOT, Commands, Fact, Item, Race

PAGE, CHART = ROOT / "docs/benchmarks.md", ROOT / "docs/benchmarks.svg"
ROW, LABELS, BARS = 20, 560, 300
SMALLEST, LARGEST = 0.5, 500


def figure(number: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{number:,.{max(0, 2 - math.floor(math.log10(number)))}f}"


def line(item: Item) -> str:
    if isinstance(item, Commands):
        times = " | ".join(f"{seconds:.2f}" for seconds in item.seconds.values())
        return f"| {item.case} | {times} | {item.megabytes:.0f} |"
    if isinstance(item, Fact):
        return f"| {item.what} | {item.value} |"
    times = f"{figure(item.baseline_seconds)} s | {figure(item.swath_seconds)} s"
    speed = figure(item.baseline_seconds / item.swath_seconds)
    return f"| {item.case} | {item.baseline} | {times} | {speed}x |"


def write(name: str, items: list[Item]) -> None:
    steps = next((list(item.seconds) for item in items if isinstance(item, Commands)), [])
    headings = {
        Race: "| Case | Baseline | Its time | swath | Speed |\n|---|---|--:|--:|--:|",
        Commands: f"| Seconds | {' | '.join(steps)} | MB |\n|---|" + "--:|" * (len(steps) + 1),
        Fact: "| Also measured | |\n|---|---|",
    }
    tables = [
        "\n".join([heading, *rows])
        for kind, heading in headings.items()
        if (rows := [line(item) for item in items if isinstance(item, kind)])
    ]
    before, mark, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
    page = before + mark + "\n\n".join(tables) + "\n" + rest[rest.index("<!-- end -->") :]
    PAGE.write_text(page)
    CHART.write_text(chart(page))


def chart(page: str) -> str:
    def across(speed: float) -> float:
        share = math.log(min(max(speed, SMALLEST), LARGEST) / SMALLEST, LARGEST / SMALLEST)
        return round(LABELS + BARS * share, 1)

    shapes, y, par = [], 0, across(1)
    for title, section in re.findall(
        r"^## (.+?)\n(.*?)(?=^## |\Z)", page, re.DOTALL | re.MULTILINE
    ):
        races = re.findall(
            r"^\| (.+?) \| (.+?) \| .+ s \| .+ s \| (.+)x \|$", section, re.MULTILINE
        )
        if races:
            y += ROW * 3 // 2
            shapes.append(f'<text x="8" y="{y}" font-weight="bold">{title.replace("`", "")}</text>')
        for case, baseline, speed in races:
            y += ROW
            end = across(float(speed.replace(",", "")))
            label = html.escape(f"{case}, against {baseline}".replace("`", ""))
            colour = "#2a9d8f" if end >= par else "#e07a3f"
            shapes += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{label}</text>',
                f'<path d="M{par} {y - 4}H{end}" stroke="{colour}" stroke-width="12"/>',
                f'<text x="{max(end, par) + 6}" y="{y}">{speed}x</text>',
            ]
    size = f'width="{LABELS + BARS + 60}" height="{y + ROW}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">',
            f'<rect {size} fill="white"/><path d="M{par} {ROW}V{y + 8}" stroke="gray"/>',
            *shapes,
            "</svg>\n",
        ]
    )
