"""One self-contained HTML page with the source and the stages side by side."""

from __future__ import annotations

import html
import linecache
import os
from collections.abc import Iterable, Iterator, Mapping

from bytewarp import lowering, tracer
from bytewarp.cli.inspection.lines import Place
from bytewarp.cli.inspection.report import Report

_OWN_FOLDERS = tuple(os.path.join(folder, "") for folder in (*tracer.__path__, *lowering.__path__))
_SHOWN_AT_FIRST = ("bytecode", "mir", "ptx")
_STYLE = """
:root { color-scheme: light dark; font: 14px system-ui, sans-serif; }
body { margin: 0; height: 100vh; display: flex; flex-direction: column; }
header { padding: 8px 12px; border-bottom: 1px solid #8886; }
h1 { font-size: 18px; margin: 0 0 4px; }
header pre { margin: 4px 0; max-height: 25vh; overflow: auto; }
label { margin-right: 12px; white-space: nowrap; display: inline-block; }
main { flex: 1; display: flex; min-height: 0; overflow-x: auto; }
section { flex: 1 0 330px; min-width: 0; display: flex; flex-direction: column; border-right: 1px solid #8886; }
section:first-child { flex-grow: 3; }
section[hidden] { display: none; }
h2 { font-size: 14px; margin: 0; padding: 4px 8px; background: #8882; }
output, .file { font-weight: normal; opacity: .7; }
.text { flex: 1; overflow: auto; position: relative; font: 12px/1.4 ui-monospace, monospace; tab-size: 4; }
.text div { white-space: pre; padding: 0 8px; min-height: 1.4em; width: max-content; min-width: calc(100% - 16px); }
[data-place] { cursor: pointer; }
[data-place]:hover { background: #8883; }
.float64 { box-shadow: inset 3px 0 #d60; }
.text .marked { background: #fc06; }
"""
_SCRIPT = """
let picked = null;
function mark(origin) {
  for (const section of document.querySelectorAll("section")) {
    const text = section.querySelector(".text");
    for (const line of text.querySelectorAll(".marked")) line.classList.remove("marked");
    const lines = text.querySelectorAll(`[data-place="${picked}"]`);
    for (const line of lines) line.classList.add("marked");
    section.querySelector("output").value = picked === null ? "" : `${lines.length} marked`;
    if (lines.length && !text.contains(origin)) text.scrollTop = lines[0].offsetTop - text.clientHeight / 4;
  }
}
function pick(event) {
  const line = event.target.closest("[data-place]");
  if (!line || (event.type === "keydown" && event.key !== "Enter")) return;
  picked = line.dataset.place;
  mark(line);
}
document.addEventListener("click", pick);
document.addEventListener("keydown", pick);
document.addEventListener("change", ({target}) => {
  document.getElementById(target.value).hidden = !target.checked;
  mark(null);
});
"""


def render(report: Report, summary: str, stages: Mapping[str, Iterable[tuple[str, Place | None]]]) -> str:
    """Return the page. All text in it is escaped."""
    listed = {name: [(text, _users(place)) for text, place in lines] for name, lines in stages.items()}
    places = {place for lines in listed.values() for _, place in lines if place}
    files = list(dict.fromkeys(place[0] for lines in listed.values() for _, place in lines if place))
    # Debug information spells a path in ASCII.
    numbers = {_ascii(file): number for number, file in reversed(list(enumerate(files)))}

    def row(text: str, place: Place | None, extra: str = "") -> str:
        key = f' data-place="{numbers[_ascii(place[0])]}:{place[1]}"' if place else ""
        return f"<div{key}{extra}>{html.escape(text)}</div>"

    def source() -> Iterator[str]:
        wide = {(line["file"], line["line"]) for line in report.float64}
        for file in (file for number, file in enumerate(files) if numbers[_ascii(file)] == number):
            yield row(file, None, ' class="file"')
            used = {line for name, line in places if _ascii(name) == _ascii(file)}
            shown = sorted({near for line in used for near in range(line - 2, line + 3) if near > 0})
            for previous, line in zip([0, *shown], shown, strict=False):
                text = linecache.getline(file, line)
                if previous and line > previous + 1:
                    yield row("", None)
                if line in used:
                    extra = ' tabindex="0"' + ' class="float64" title="computes in float64"' * ((file, line) in wide)
                    yield row(f"{line:>4}  {text.rstrip()}", (file, line), extra)
                elif text:
                    yield row(f"{line:>4}  {text.rstrip()}", None)

    columns = {"source": list(source())} | {name: [row(*line) for line in lines] for name, lines in listed.items()}
    visible = {"source", *_SHOWN_AT_FIRST, list(columns)[-1]}
    switches, sections = [], []
    for number, (name, rows) in enumerate(columns.items()):
        title, shown = html.escape(name), name in visible
        switches.append(f'<label><input type="checkbox" value="stage{number}"{" checked" * shown}>{title}</label>')
        sections.append(
            f'<section id="stage{number}" aria-label="{title}"{" hidden" * (not shown)}>'
            f'<h2>{title} <output></output></h2><div class="text">{"".join(rows)}</div></section>'
        )
    title = html.escape(report.kernel)
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>\n'
        f"<header><h1>{title}</h1><pre>{html.escape(summary)}</pre>Pick a line to see what it became. Show: "
        f"{''.join(switches)}</header>\n<main>{''.join(sections)}</main>\n<script>{_SCRIPT}</script></html>\n"
    )


def _users(place: Place | None) -> Place | None:
    """Return a place if it is in the user's code. Before inlining, the compiler's device functions have their own."""
    return place if place and place[1] and not place[0].startswith(_OWN_FOLDERS) else None


def _ascii(path: str) -> str:
    return path.encode("ascii", "replace").decode()
