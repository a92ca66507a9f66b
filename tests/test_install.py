import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.jobs import one_node
from tests.support.tasks import flags_of

FOLDERS = ("configs", "data", "launch", "trainers")


@pytest.mark.multiprocess
def test_the_wheel_is_whole_and_trains_beside_a_users_own_modules(models, tmp_path):
    source = tmp_path / "source"
    for name in (*FOLDERS, ".package"):
        shutil.copytree(tiny.ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(tiny.ROOT / name, source)
    files = {f"shardtune/{path.relative_to(source)}" for name in FOLDERS for path in source.glob(f"{name}/**/*.*")}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert files - set(wheel.namelist()) == set()
        wheel.extractall("site")

    for name in FOLDERS:
        Path(f"{name}.py").write_text("raise SystemExit('the user has a module of this name')")
    with Path("site/shardtune/__init__.py").open("a") as file:
        file.write("print('from the wheel')")
    flags = flags_of("dialogue", models) | {"max_steps": 1, "deepspeed": "zero3", "output_dir": "run", "cache_dir": "c"}
    launcher = [sys.executable, "-m", "torch.distributed.run", *map(str, one_node(2)), "-m", "shardtune.launch.train"]
    job = subprocess.run(
        launcher + tiny.as_argv(flags), env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, text=True
    )
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("from the wheel") == 2
    assert Path("run/report.html").exists()


def test_a_missing_extra_is_named_with_its_install_line(shardtune, models, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    printed = shardtune("plan", **flags_of("dialogue", models), use_lora=True)
    assert printed.status == 2
    assert "(the extra `lora`): pip install peft" in printed.err
