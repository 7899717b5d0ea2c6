"""A benchmark's results as a Markdown table and as a plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .peers import OURS

Results = dict[str, Any]


def _rate(workload: Results, contender: str) -> str:
    rate = workload["rates"].get(contender)
    return "not run" if rate is None else f"{rate:.3g}"


def _best_peer(workload: Results) -> str:
    peers = [name for name in workload["rates"] if not name.startswith(OURS)]
    return str(max(peers, key=workload["rates"].get, default=""))


def _against_best_peer(workload: Results) -> str:
    rates, peer = workload["rates"], _best_peer(workload)
    return f"{rates[OURS] / rates[peer]:.2f}" if peer else "no peer"


def _not_run(workload: Results, label: str) -> list[str]:
    return [f"- {name}, {label}: {why}" for name, why in workload["not_run"].items()]


def _lines(results: Results, rows: list[list[str]]) -> list[str]:
    versions = ", ".join(f"{name} {number}" for name, number in results["versions"].items())
    heading = f"Measured on {results['device']} ({versions})."
    return [heading, "", *(f"| {' | '.join(row)} |" for row in rows)]


def model_table(results: Results) -> str:
    ours, stock = names = results["contenders"]
    times, peaks = ([f"{name}, {unit}" for name in names] for unit in ("ms", "peak GiB"))
    rows = [["Workload", *times, "Times as fast", *peaks], ["---"] + ["--:"] * 5]
    for workload in results["workloads"]:
        seconds, sizes = workload["seconds"], workload["peak_bytes"]
        times = [f"{1000 * seconds[name]:.1f}" for name in names]
        peaks = [f"{sizes[name] / 2**30:.2f}" if sizes else "not measured" for name in names]
        rows.append([workload["name"], *times, f"{seconds[stock] / seconds[ours]:.2f}", *peaks])
    return "\n".join(_lines(results, rows)) + "\n"


def sweep_table(results: Results) -> str:
    columns = ("TFLOP/s", "best peer", "ratio")
    names = [f"{name}, {column}" for name in ("Forward", "Backward") for column in columns]
    rows = [["Workload", *names], ["---"] + ["--:"] * len(names)]
    notes = []
    for workload in results["workloads"]:
        rows.append([workload["name"]])
        for name, timed in workload["passes"].items():
            rows[-1] += [
                _rate(timed, OURS),
                _rate(timed, _best_peer(timed)),
                _against_best_peer(timed),
            ]
            notes += _not_run(timed, f"{workload['name']} {name}")
    return "\n".join(_lines(results, rows) + ["", "Not run:", *notes] * bool(notes)) + "\n"


def table(results: Results) -> str:
    names = results["contenders"]
    rows = [["Workload", "Unit", *names, "Against the best peer", "Workspace, KiB"]]
    rows.append(["---", "---"] + ["--:"] * (len(names) + 2))
    notes = []
    for workload in results["workloads"]:
        workspace = workload["workspace_bytes"]
        rows.append(
            [
                workload["name"],
                workload["unit"],
                *(_rate(workload, name) for name in names),
                _against_best_peer(workload),
                "not measured" if workspace is None else f"{workspace / 1024:.0f}",
            ]
        )
        notes += _not_run(workload, workload["name"])

    lines = _lines(results, rows)
    if times := results.get("host_microseconds"):
        host = ", ".join(f"{name} {us:.1f} µs" for name, us in times.items())
        lines += ["", f"Host time of a warm tiny call: {host}."]
    if peaks := results.get("peak_bytes"):
        memory = ", ".join(
            f"{size / 2**20:.0f} MiB at S {length}" for length, size in peaks.items()
        )
        lines += ["", f"Peak memory of a forward and backward pass: {memory}."]
    if notes:
        lines += ["", "Not run:", *notes]
    return "\n".join(lines) + "\n"


def plot(results: Results, path: Path) -> None:
    by_unit: dict[str, list[Results]] = {}
    for workload in results["workloads"]:
        by_unit.setdefault(workload["unit"], []).append(workload)
    names = results["contenders"]
    width = 0.85 / len(names)

    figure = Figure(figsize=(13, 4.5), layout="constrained")
    ratios = [len(workloads) for workloads in by_unit.values()]
    panels = figure.subplots(1, len(by_unit), width_ratios=ratios, squeeze=False)[0]
    for axes, (unit, workloads) in zip(panels, by_unit.items(), strict=True):
        for place, name in enumerate(names):
            shift = (place - (len(names) - 1) / 2) * width
            bars = axes.bar(
                [index + shift for index in range(len(workloads))],
                [workload["rates"].get(name, 0) for workload in workloads],
                width,
                label=name,
            )
            labels = [_rate(workload, name) for workload in workloads]
            axes.bar_label(bars, labels, fontsize=7, rotation=90, padding=2)
        axes.margins(y=0.1)
        axes.set_xticks(range(len(workloads)), [workload["name"] for workload in workloads])
        axes.set_ylabel(f"useful {unit}")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(names)
    )
    figure.suptitle(f"bf16 {results['pass']}, measured on {results['device']}")
    figure.savefig(path, dpi=100)
