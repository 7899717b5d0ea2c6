"""What `qualify` found out about a file, kept by its hash."""

import dataclasses
import json
import uuid
import warnings
from pathlib import Path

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


def _path(sha256: str, on_gpu: bool) -> Path:
    return cache_directory() / "verdicts" / f"{sha256}.{'gpu' if on_gpu else 'emulator'}.json"


def write_verdict(verdict: Verdict) -> None:
    path = _path(verdict.sha256, verdict.on_gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    record = {"format": FORMAT, **dataclasses.asdict(verdict)}
    draft.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    draft.replace(path)


def read_verdict(sha256: str, computes: str, on_gpu: bool) -> Verdict | None:
    path = _path(sha256, on_gpu)
    try:
        record = dict(json.loads(path.read_bytes()))
        if (found := record.pop("format", None)) != FORMAT:
            raise ValueError(f"its format is {found}, and this release reads {FORMAT}")
        verdict = Verdict(**record)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as problem:
        warnings.warn(f"sdpa_rocm: skipping the verdict {path}: {problem}", stacklevel=1)
        return None
    return verdict if (verdict.sha256, verdict.computes) == (sha256, computes) else None
