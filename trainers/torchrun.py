"""Notes that a node's ranks leave for each other, and for their successors, in torchrun's own scratch folder."""

import os
import sys
from pathlib import Path

from filelock import FileLock


def report_once(message: str) -> None:
    """Print `message`, unless another rank on this node has met a failure first.

    torchrun ends all ranks as soon as one exits, so none may leave while the first is still printing.
    """
    if (attempt := _attempt_folder()) is None:
        print(message, file=sys.stderr, flush=True)
        return
    reported = attempt / "shardtune-reported"
    with FileLock(reported.with_suffix(".lock")):
        if not reported.exists():
            print(f"\n{message}\n", file=sys.stderr, flush=True)
            reported.touch()


def remember_run_folder(folder: Path) -> None:
    if attempt := _attempt_folder():
        (attempt.parent / "shardtune-run").write_text(str(folder), encoding="utf-8")


def folder_before_restart() -> Path | None:
    """Where the job trained before --max-restarts started it again."""
    attempt = _attempt_folder()
    if attempt and attempt.name != "attempt_0" and (note := attempt.parent / "shardtune-run").exists():
        return Path(note.read_text(encoding="utf-8"))
    return None


def _attempt_folder() -> Path | None:
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # .../attempt_N/LOCAL_RANK/error.json
    return error_file.parent.parent if error_file.name == "error.json" else None
