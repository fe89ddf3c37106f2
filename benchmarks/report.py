"""Tables and a plot from the files of `benchmarks.kernels`: `python -m benchmarks.report FILE... [--plot OUT.svg]`."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Cell = dict[str, Any]
OURS = ("16 bits", "8 bits")
BANDS = {"1-16": range(1, 17), "17-512": range(17, 513), "513 up": range(513, 1 << 31)}


def time_of(cell: Cell, name: str) -> float | None:
    """A peer counts with the better of its two launch modes."""
    return min((time for way, time in cell["microseconds"].items() if way.removesuffix("+pdl") == name), default=None)


def by_shape(cells: list[Cell]) -> dict[tuple[int, int], list[Cell]]:
    shapes = defaultdict(list)
    for cell in cells:
        shapes[cell["n"], cell["k"]].append(cell)
    return shapes


def print_row(*entries: object) -> None:
    print("|", " | ".join(map(str, entries)), "|")


def print_times(cells: list[Cell]) -> None:
    row_counts = sorted({cell["m"] for cell in cells})
    print_row("N x K", "us at M =", *row_counts)
    print_row(*["---"] * (2 + len(row_counts)))
    for (n, k), own in by_shape(cells).items():
        for index, name in enumerate(dict.fromkeys(way.removesuffix("+pdl") for way in own[0]["microseconds"])):
            times = [time_of(cell, name) or 0 for cell in own]
            print_row("" if index else f"{n} x {k}", name, *(f"{time:.{int(time < 100)}f}" for time in times))


def print_bands(cells: list[Cell]) -> None:
    for peer in ("humming", "humming-fp8", "cublas"):
        for ours in OURS if time_of(cells[0], peer) else ():
            for band, rows in BANDS.items():
                ratios = [
                    (time_of(cell, peer) or 0) / cell["microseconds"][ours] for cell in cells if cell["m"] in rows
                ]
                if ratios:
                    print(f"{ours} against {peer}, M {band}: {geometric_mean(ratios):.3f}x, worst {min(ratios):.2f}x")
    for ours in OURS:
        fall, where = max(
            (1 - later["microseconds"][ours] / earlier["microseconds"][ours], (*shape, earlier["m"], later["m"]))
            for shape, own in by_shape(cells).items()
            for index, earlier in enumerate(own)
            for later in own[index:]
        )
        print(f"{ours}: time falls by at most {fall:.0%} as M grows (N, K, from, to: {where})")


def plot(result: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    cells = [cell for cell in result["cells"] if cell["suite"] == "main"]
    best_rate = max(cell["m"] * cell["n"] * cell["k"] / cell["microseconds"]["cublas"] for cell in cells)
    lines = {
        "cublas": "cuBLAS bf16",
        "humming": "Humming",
        "16 bits": "FP4Linear, 16 bits",
        "8 bits": "FP4Linear, 8 bits",
    }
    plt.rcParams["svg.fonttype"] = "none"
    figure, grid = plt.subplots(2, 3, figsize=(11, 6.2), layout="constrained", sharex=True)
    for axes, ((n, k), own) in zip(grid.flat, by_shape(cells).items(), strict=False):
        rows = [cell["m"] for cell in own]
        for (name, label), color in zip(lines.items(), ("#888888", "#e69f00", "#0072b2", "#009e73"), strict=True):
            axes.plot(rows, [time_of(cell, name) for cell in own], ".-", label=label, color=color)
        reading = n * k * 4.5 / 8 / result["memory_gb_per_s"] / 1e3
        floor = [max(reading, m * n * k / best_rate) for m in rows]
        axes.plot(rows, floor, "k:", label="floor at 16 bits: memory, or cuBLAS's best rate")
        axes.set(title=f"N {n}, K {k}", yscale="log")
        axes.set_xscale("log", base=2)
        axes.set_xticks([1, 16, 256, 4096], ["1", "16", "256", "4096"])
    figure.supxlabel("rows (M)")
    figure.supylabel(f"microseconds, {result['card']}")
    figure.legend(*grid.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--plot", type=Path, help="of the first file's main suite")
    args = parser.parse_args()
    results = [json.loads(file.read_text()) for file in args.files]
    for result in results:
        for suite in dict.fromkeys(cell["suite"] for cell in result["cells"]):
            cells = [cell for cell in result["cells"] if cell["suite"] == suite]
            print(f"\n{result['card']}, torch {result['torch']}: {suite}, {cells[0]['format']}, {cells[0]['dtype']}\n")
            print_times(cells)
            print()
            print_bands(cells)
    print("\nhost us per eager call:", ", ".join(f"{name} {time:.1f}" for name, time in results[0]["host"].items()))
    if args.plot:
        plot(results[0], args.plot)


if __name__ == "__main__":
    main()
