"""Results as a table and as a plot."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from xml.sax.saxutils import escape


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    ours: Sequence[float]
    against: str
    theirs: Sequence[float]
    less_is_better: bool = False

    @property
    def advantage(self) -> float:
        ratio = statistics.median(self.ours) / statistics.median(self.theirs)
        return 1 / ratio if self.less_is_better else ratio

    def line(self) -> str:
        cells = [self.work, self.unit, _spread(self.ours), self.against, _spread(self.theirs), f"{self.advantage:.2f}×"]
        return f"| {' | '.join(cells)} |"


HEADING = "| Work | Unit | Hearth | Against | Its figure | Advantage |\n|---|---|---|---|---|---|"


def plot(rows: Sequence[Row]) -> str:
    """An SVG picture: a bar for each advantage, on a logarithmic scale."""

    def x_of(advantage: float) -> int:
        return round(640 + 50 * math.log2(min(max(advantage, 0.4), 40)))

    height, marks = 22 * len(rows) + 36, []
    for tick in (0.5, 1, 2, 4, 8, 16, 32):
        marks.append(f'<path d="M{x_of(tick)} 4V{height - 22}" stroke="{"#555" if tick == 1 else "#ddd"}"/>')
        marks.append(f'<text x="{x_of(tick)}" y="{height - 8}" text-anchor="middle">{tick}×</text>')
    for index, row in enumerate(rows):
        y, (left, right) = 8 + 22 * index, sorted((x_of(1), x_of(row.advantage)))
        colour = "#c8551b" if row.advantage >= 1 else "#777"
        marks.append(
            f'<text x="570" y="{y + 12}" text-anchor="end">{escape(f"{row.work}, against {row.against}")}</text>'
        )
        marks.append(f'<rect x="{left}" y="{y}" width="{max(right - left, 1)}" height="15" fill="{colour}"/>')
        marks.append(f'<text x="{right + 5}" y="{y + 12}">{row.advantage:.2f}×</text>')
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 960 {height}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect width="960" height="{height}" fill="#fff"/>', *marks, "</svg>\n"])


def _spread(values: Sequence[float]) -> str:
    def short(value: float) -> str:
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")

    middle = short(statistics.median(values))
    return middle if len(values) == 1 else f"{middle} ({short(min(values))}–{short(max(values))})"
