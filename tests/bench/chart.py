"""Draws the ratios to the fastest peer as bars."""

from tests.bench.rows import GOALS

LEFT, UNIT, BAR, COLOURS = 230, 90, 14, ("#2b6cb0", "#7fb3e0", "#718096")


def draw(ratios_by_model):
    rows = [row for row in GOALS if any(row in ratios for ratios in ratios_by_model.values())]
    pitch, most = (
        BAR * len(ratios_by_model) + 12,
        max(2, *(max(r.values(), default=0) for r in ratios_by_model.values())),
    )
    width, bottom = max(640, round(LEFT + UNIT * most + 60)), 40 + pitch * len(rows)
    parts = [
        '<rect width="100%" height="100%" fill="white"/>',
        _text(10, 20, "Speed over the fastest peer. The grey line is equal speed."),
    ]
    for index, row in enumerate(rows):
        top = 40 + pitch * index
        parts.append(_text(10, top + pitch // 2 - 2, row))
        for place, (model, ratios) in enumerate(ratios_by_model.items()):
            if ratio := ratios.get(row):
                y, colour = top + BAR * place, COLOURS[place % 3]
                parts.append(
                    f'<rect x="{LEFT}" y="{y}" width="{UNIT * ratio:.0f}" height="{BAR - 2}" fill="{colour}"/>'
                )
                parts.append(_text(LEFT + UNIT * ratio + 6, y + 10, f"{ratio:.2f}, {model}"))
    parts.append(_line(LEFT + UNIT, 34, bottom - 6, "#4a5568"))
    size = f'width="{width + 40}" height="{bottom}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([start, *parts, "</svg>\n"])


def _text(x, y, words):
    return f'<text x="{x:.0f}" y="{y}">{words}</text>'


def _line(x, top, bottom, colour):
    return f'<line x1="{x:.0f}" x2="{x:.0f}" y1="{top}" y2="{bottom}" stroke="{colour}" stroke-width="2"/>'
