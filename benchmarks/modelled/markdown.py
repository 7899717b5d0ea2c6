"""Prints a table a row at a time, since each takes a while to model."""


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_heading(*names: str) -> None:
    print_row(*names)
    print_row(*["---"] * len(names))
