"""Reads the package's tables: CSV with aligned columns, and comments that begin with #."""

import csv
from pathlib import Path


def read_rows(path: Path) -> list[dict[str, str]]:
    lines = (line for line in path.read_text(encoding="utf-8").splitlines() if line[:1] != "#")
    return list(csv.DictReader(lines, skipinitialspace=True))
