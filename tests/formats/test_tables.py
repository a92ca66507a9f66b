"""tables-1/ holds runs that `train` began before it told missing labels and ids. It is never made anew.

Each was stopped after its second step. expected.json has the losses of the same run unbroken.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.jobs import train

STORED = Path(__file__).with_name("tables-1")


@pytest.mark.multiprocess
@pytest.mark.parametrize(
    ("run", "warning"), [("na", "regions.csv has the class 'NA'."), ("ids", "labels.csv is trained as a target.")]
)
def test_a_run_goes_on_reading_its_tables_as_it_began(run, warning):
    shutil.copytree(STORED, STORED.name)
    expected = json.loads((STORED / "expected.json").read_text())[run]
    resumed = train(resume=STORED / run / "step-000002")
    assert resumed.column("train/loss") == pytest.approx(expected, rel=1e-5)
    assert f"{warning} The run goes on as it began" in resumed.output
    assert warning in train(resume=resumed.folder, max_steps=5).output  # from a checkpoint that this release wrote
