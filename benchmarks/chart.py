"""Draw the README's chart from the benchmark's results.

python -m benchmarks.chart build/benchmarks.json docs/images/speed.svg
"""

import json
import sys
from pathlib import Path

_WIDTH, _LEFT, _TOP, _ROW, _LONGEST_BAR = 720, 150, 56, 34, 330
_STYLE = """
text { font: 14px system-ui, sans-serif; fill: #1f2328 } .note { fill: #59636e; font-size: 13px }
.page { fill: #fff } .bar { fill: #9aa4af } .ours { fill: #0b6bcb }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .note { fill: #9aa4af } .page { fill: #0d1117 }
  .bar { fill: #59636e } .ours { fill: #4c9aff }
}
"""


def draw(results: dict) -> str:
    fast, slow = results["jsonl"], results["slow-peers"]
    ours = fast["input_mb"] / fast["tokenmill"]["seconds"]
    bars = [
        ("tokenmill", ours, f"checked, resumable, {fast['tokenmill']['peak_mb']:,.0f} MB"),
        ("gigatoken script", ours / fast["speed_ratio"], f"no checks, {fast['script']['peak_mb']:,.0f} MB"),
        ("datatrove", ours / slow["speed_ratio"]["datatrove"], ""),
        ("Data Forager", ours / slow["speed_ratio"]["forager"], ""),
    ]
    height, scale = _TOP + _ROW * len(bars) + 8, _LONGEST_BAR / max(rate for _, rate, _ in bars)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" width="{_WIDTH}">',
        f'<style>{_STYLE}</style><rect class="page" width="100%" height="100%"/>',
        '<text x="16" y="30" font-weight="600">From JSONL to token files, in MB of text a second</text>',
    ]
    for number, (name, rate, note) in enumerate(bars):
        y, length = _TOP + _ROW * number, round(rate * scale, 1)
        parts += [
            f'<text x="{_LEFT - 12}" y="{y + 16}" text-anchor="end">{name}</text>',
            f'<rect class="{"bar" if number else "ours"}" x="{_LEFT}" y="{y}" width="{length}" height="22"/>',
            f'<text x="{_LEFT + length + 8}" y="{y + 16}">{rate:.{int(rate < 10)}f}'
            f'<tspan class="note" dx="10">{note}</tspan></text>',
        ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(draw(json.loads(Path(sys.argv[1]).read_text())))
