"""What docs/architecture.md says of the source holds."""

import re
from collections import Counter

from importlinter.cli import lint_imports

from tests.support.tiny import ROOT

SOURCE = {
    str(path.relative_to(ROOT)): path.read_text()
    for folder in ("configs", "data", "launch", "trainers")
    for path in (ROOT / folder).rglob("*.py")
}


def files_with(pattern):
    return {name for name, text in SOURCE.items() if re.search(pattern, text)}


def test_imports_run_one_way():
    assert lint_imports(str(ROOT / "pyproject.toml"), no_cache=True) == 0


def test_no_two_classes_share_a_name():
    names = Counter(name for text in SOURCE.values() for name in re.findall(r"^class _?(\w+)", text, re.MULTILINE))
    assert [name for name, count in names.items() if count > 1] == []


def test_private_deepspeed_names_are_in_one_file():
    private = r"\bds_\w+|deepspeed\.(runtime|ops|_)|_groups_flat|_flat_groups|zero_pp_rank"
    inside_the_optimizer = r"(deepspeed|engine)\.optimizer\.(?!param_groups)"
    assert files_with(f"{private}|{inside_the_optimizer}") == {"trainers/distributed/deepspeed_private.py"}


def test_a_runs_settings_are_changed_in_one_file():
    assert files_with(r"\.with_(values|defaults)\(") == {"trainers/resolve.py"}
