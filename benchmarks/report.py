"""Makes tables and plots of the benchmarks' results. As a command, it puts them into a page."""

import argparse
import functools
import json
import re
from pathlib import Path
from typing import Any

from .ours import OURS

Results = dict[str, Any]
Table = list[list[str]]

# The heading of each benchmark's table in docs/performance.md.
SECTIONS = {
    "forward": "Forward",
    "backward": "Backward",
    "layers": "Layers of real models",
    "sweep": "Other shapes",
    "decode": "Decode",
    "serve": "Serving",
    "models": "Whole models",
}
PLOTTED = ("forward", "backward", "decode")


def _rate(row: Results, contender: str) -> str:
    if contender in row["rates"]:
        return f"{row['rates'][contender]:.{3 if row['rates'][contender] < 999 else 4}g}"
    return "n/a" if contender in row["not_applicable"] else "not run"


def _best_peer(row: Results) -> str:
    peers = [name for name in row["rates"] if not name.startswith(OURS)]
    return str(max(peers, key=row["rates"].get, default=""))


def _ratio(row: Results) -> float | None:
    rates, peer = row["rates"], _best_peer(row)
    return rates[OURS] / rates[peer] if peer and OURS in rates else None


def _ratio_text(row: Results) -> str:
    return "none" if (ratio := _ratio(row)) is None else f"{ratio:.2f}"


def _timed(results: Results) -> list[str]:
    rows = results["workloads"]
    return [name for name in results["contenders"] if any(name in row["rates"] for row in rows)]


def _model_cells(row: Results) -> list[str]:
    names, sizes, interval = row["contenders"], row["peak_bytes"], row["interval"]
    return [
        *(f"{1000 * row['seconds'][name]:.1f}" for name in names),
        f"{row['ratio']:.3f}",
        "{:.3f} to {:.3f}".format(*interval) if interval else "too few rounds",
        *(f"{sizes[name] / 2**30:.2f}" if sizes else "not measured" for name in names),
        *(", ".join(sorted(tiers)) or "no call" for tiers in row["tiers"].values()),
    ]


def _model_table(results: Results) -> Table:
    figures = ["Ours, ms", "Theirs, ms", "Times as fast", "95% interval"]
    figures += ["Ours, peak GiB", "Theirs, peak GiB"]
    table = [["Workload", "Against", *figures, "Forward tiers", "Backward tiers"]]
    table.append(["---", "---", *["--:"] * len(figures), "---", "---"])
    for row in results["workloads"]:
        cells = ["not run"] * (len(figures) + 2) if "not_run" in row else _model_cells(row)
        table.append([row["name"], row["contenders"][1], *cells])
    return table


def _table_of_both_passes(results: Results) -> Table:
    rows = {(row["name"], row["pass"]): row for row in results["workloads"]}
    passes, columns = ("forward", "backward"), ("TFLOP/s", "best peer", "ratio")
    titles = [f"{timed.title()}, {column}" for timed in passes for column in columns]
    table = [["Workload", *titles], ["---"] + ["--:", "---", "--:"] * len(passes)]
    for name in dict.fromkeys(name for name, _ in rows):
        table.append([name])
        for timed in passes:
            if row := rows.get((name, timed)):
                peer = _best_peer(row)
                best = f"{_rate(row, peer)} ({peer})" if peer else "none"
                table[-1] += [_rate(row, OURS), best, _ratio_text(row)]
            else:
                table[-1] += [""] * len(columns)
    return table


def _table_of_all_contenders(results: Results) -> Table:
    names = _timed(results)
    table = [["Workload", "Unit", *names, "Best peer", "Against it", "Workspace, KiB"]]
    table.append(["---", "---", *["--:"] * len(names), "---", "--:", "--:"])
    for row in results["workloads"]:
        rates, size = [_rate(row, name) for name in names], row["workspace_bytes"]
        workspace = "not measured" if size is None else f"{size / 1024:.0f}"
        best = _best_peer(row) or "none"
        table.append([row["name"], row["unit"], *rates, best, _ratio_text(row), workspace])
    return table


def table(results: Results) -> str:
    name = results["benchmark"]
    make = _table_of_all_contenders if name in (*PLOTTED, "serve") else _table_of_both_passes
    rows = _model_table(results) if name == "models" else make(results)
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _ranges(results: Results) -> list[str]:
    groups: dict[str, list[tuple[float, str]]] = {}
    for row in results["workloads"]:
        if ratio := _ratio(row):
            kind = f"{row['pass']}, {'padded' if row['padded'] else 'dense'}"
            groups.setdefault(kind, []).append((ratio, row["name"]))
    return [
        f"- {kind}: " + " to ".join("{:.2f} ({})".format(*end(ratios)) for end in (min, max))
        for kind, ratios in sorted(groups.items())
    ]


def _failures(results: Results) -> list[str]:
    places: dict[tuple[str, str], list[str]] = {}
    for row in results["workloads"]:
        for failure in row["not_run"].items():
            places.setdefault(failure, []).append(f"{row['name']} {row['pass']}")
    return [f"- {name} ({', '.join(where)}): {why}" for (name, why), where in places.items()]


def _notes(results: Results) -> str:
    if results["benchmark"] == "models":
        failed = [row for row in results["workloads"] if "not_run" in row]
        reasons = "".join(f"- {row['name']}: {row['not_run']}\n" for row in failed)
        return reasons and f"\nNot run:\n{reasons}"
    lines = ["", f"Timed: {'; '.join(_timed(results))}."]
    if ranges := _ranges(results):
        lines += ["", "Against the best peer:", *ranges]
    if times := results.get("host_microseconds"):
        host = ", ".join(f"{name} {us:.1f} µs" for name, us in times.items())
        lines += ["", f"Host time of a warm tiny call: {host}."]
    if rate := results.get("copy_rate"):
        lines += ["", f"A copy on the device moves {rate:.3g} TB/s."]
    if peaks := results.get("peak_bytes"):
        memory = ", ".join(f"{size / 2**20:.0f} MiB at S {rows}" for rows, size in peaks.items())
        lines += ["", f"Peak memory of a forward and backward pass: {memory}."]
    if failures := _failures(results):
        lines += ["", "Not run:", *failures]
    return "\n".join(lines) + "\n"


def plot(results: Results, folder: Path) -> None:
    if results["benchmark"] not in PLOTTED or not _timed(results):
        return
    from matplotlib.figure import Figure  # Slow, and no child process needs it.

    rows, names = results["workloads"], _timed(results)
    figure = Figure(figsize=(13, 4.5), layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(names)
    for place, name in enumerate(names):
        shift = (place - (len(names) - 1) / 2) * width
        heights = [row["rates"].get(name, 0) for row in rows]
        bars = axes.bar([index + shift for index in range(len(rows))], heights, width, label=name)
        axes.bar_label(bars, [_rate(row, name) for row in rows], fontsize=7, rotation=90, padding=2)
    axes.margins(y=0.1)
    axes.set_xticks(range(len(rows)), [row["name"] for row in rows])
    axes.set_ylabel(f"useful {rows[0]['unit']}")
    figure.legend(loc="outside lower center", ncols=min(len(names), 5))
    figure.suptitle(f"bf16 {results['benchmark']}, measured on {results['device']}")
    figure.savefig(folder / f"{results['benchmark']}.png", dpi=100)


def text(results: Results) -> str:
    versions = ", ".join(f"{name} {number}" for name, number in results["versions"].items())
    return f"Measured on {results['device']} ({versions}).\n\n{table(results)}{_notes(results)}"


def write(results: Results, folder: Path) -> None:
    print(text(results))
    (folder / f"{results['benchmark']}.md").write_text(text(results), encoding="utf-8")
    plot(results, folder)


def with_table(page: str, results: Results) -> str:
    """The page, with this benchmark's table in the place of the first in its section."""
    title = SECTIONS[results["benchmark"]]
    found = re.search(rf"^## {title}\n(?:(?![#|]).*\n)*((?:\|.*\n)+)", page, re.MULTILINE)
    if not found:
        raise ValueError(f"the page has no table under '## {title}'")
    return page[: found.start(1)] + table(results) + page[found.end(1) :]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the folder that the benchmarks wrote")
    parser.add_argument("page", type=Path, help="such as docs/performance.md")
    arguments = parser.parse_args()
    paths = [arguments.results / f"{name}.json" for name in SECTIONS]
    found = [json.loads(path.read_text(encoding="utf-8")) for path in paths if path.exists()]
    if not found:
        parser.error(f"{arguments.results} holds none of {', '.join(path.name for path in paths)}")
    try:
        page = functools.reduce(with_table, found, arguments.page.read_text(encoding="utf-8"))
    except (OSError, ValueError) as problem:
        parser.error(str(problem))
    arguments.page.write_text(page, encoding="utf-8")
    for results in found:
        plot(results, arguments.page.parent)
        print(f"# {results['benchmark']}\n{text(results)}")


if __name__ == "__main__":
    main()
