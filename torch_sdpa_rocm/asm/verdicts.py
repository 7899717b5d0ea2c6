"""What `qualify` found out about a file, kept by its hash."""

import dataclasses
import json
import uuid
from pathlib import Path
from typing import NamedTuple

from ..generator.store import cache_directory

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Verdict:
    sha256: str
    computes: str  # what the file was tried as
    on_gpu: bool
    where: str  # the GPU's name, or "emulated gfx950"
    date: str
    failure: str | None


class Verdicts(NamedTuple):
    gpu: Verdict | None
    emulator: Verdict | None
    checks: Verdict | None  # from the emulator, with its race and wait checks on


class UnreadableVerdict(Exception):
    """It may be a rejection."""


def _path(sha256: str, kind: str) -> Path:
    return cache_directory() / "verdicts" / f"{sha256}.{kind}.json"


def write_verdict(verdict: Verdict, *, of_checks: bool = False) -> None:
    path = _path(verdict.sha256, "checks" if of_checks else "gpu" if verdict.on_gpu else "emulator")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    record = {"format": FORMAT, **dataclasses.asdict(verdict)}
    draft.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    draft.replace(path)


def _read(sha256: str, computes: str, kind: str) -> Verdict | None:
    path = _path(sha256, kind)
    try:
        record = dict(json.loads(path.read_bytes()))
        if (found := record.pop("format", None)) != FORMAT:
            raise ValueError(f"its format is {found}, and this release reads {FORMAT}")
        verdict = Verdict(**record)
        if verdict.sha256 != sha256:
            raise ValueError("it holds another hash")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError) as problem:
        raise UnreadableVerdict(f"the verdict {path} cannot be read: {problem}") from problem
    return verdict if verdict.computes == computes else None


def read_verdicts(sha256: str, computes: str) -> Verdicts:
    return Verdicts(*(_read(sha256, computes, kind) for kind in Verdicts._fields))
