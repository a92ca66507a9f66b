"""python launch/plan.py --model MODEL --data FILE --world_size 8"""

import json
from collections.abc import Sequence

from shardtune.configs.train import PlanSettings
from shardtune.launch.console import run_command


def plan(settings: PlanSettings) -> None:
    """Show the samples, batches and steps of a run. Takes train's flags and loads no weights."""
    from shardtune.trainers.plan import make_plan

    planned = make_plan(settings, settings.world_size)
    print(json.dumps(planned.figures()) if settings.as_json else "\n".join(planned.lines()))


def main(argv: Sequence[str] | None = None) -> None:
    run_command(plan, PlanSettings, argv)


if __name__ == "__main__":
    main()
