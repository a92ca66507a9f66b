import json
from pathlib import Path

import numpy as np
import pytest

from tests.support.jobs import Job, train

pytestmark = pytest.mark.multiprocess


def table(name, classes, seed):
    """Each class lies around a point of its own, far from the origin."""
    rng = np.random.default_rng(seed)
    rows = [(*rng.normal(100 + 10 * "abc".index(label), size=2), label) for label in rng.choice(list(classes), 60)]
    Path(name).write_text("x,y,kind\n" + "".join(f"{x},{y},{label}\n" for x, y, label in rows))
    return name


def test_an_exported_model_keeps_its_weights_scaling_and_classes_on_other_rows():
    flags = {"label_column": "kind", "standardize": True, "hidden_size": 16, "learning_rate": 0.05, "max_epochs": 25}
    model = train(model="mlp", data=table("first.csv", "abc", 0), **flags).folder / "model"
    fewer = table("fewer.csv", "bc", 1)

    scored = Job(command="eval", model=model, data=fewer, json=True).finish()
    assert json.loads(scored.output.splitlines()[-1])["accuracy"] == 1, scored.output

    further = train(2, model=model, data=fewer, max_steps=1, deepspeed="zero3")
    assert further.column("val/accuracy")[0] == 1
    assert (further.folder / "model/config.json").read_text() == (model / "config.json").read_text()

    Path("other.csv").write_text(Path(fewer).read_text().replace(",c\n", ",d\n"))
    refused = Job(model=model, data="other.csv").finish()
    assert refused.statuses == [2]
    assert "classes a, b, c, but this data has" in refused.output
