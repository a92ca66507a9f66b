"""Notes that a node's ranks leave for each other, and for their successors, in torchrun's own scratch folder."""

import hashlib
import os
import sys
from pathlib import Path

from filelock import FileLock

from shardtune.configs.base import Settings
from shardtune.configs.text import printable


def report_once(message: str) -> None:
    """Print `message`, unless another rank on this node has met a failure first.

    torchrun ends all ranks as soon as one exits, so none may leave while the first is still printing.
    """
    message = printable(message)
    if (attempt := _attempt_folder()) is None:
        print(message, file=sys.stderr, flush=True)
        return
    reported = attempt / "shardtune-reported"
    with FileLock(reported.with_suffix(".lock")):
        if not reported.exists():
            print(f"\n{message}\n", file=sys.stderr, flush=True)
            reported.touch()


def remember_run_folder(settings: Settings, folder: Path) -> None:
    if note := _note_for(settings):
        note.write_text(str(folder), encoding="utf-8")


def folder_before_restart(settings: Settings) -> Path | None:
    """Where the job with these settings trained before --max-restarts started it again."""
    note = _note_for(settings)
    return Path(note.read_text(encoding="utf-8")) if note and note.exists() else None


def _note_for(settings: Settings) -> Path | None:
    """The count of attempts cannot tell a restart: a node does not count one that another node caused."""
    attempt, digest = _attempt_folder(), hashlib.sha256(settings.model_dump_json().encode()).hexdigest()
    return attempt and attempt.parent / f"shardtune-run-{digest[:16]}"


def _attempt_folder() -> Path | None:
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # .../attempt_N/LOCAL_RANK/error.json
    return error_file.parent.parent if error_file.name == "error.json" else None
