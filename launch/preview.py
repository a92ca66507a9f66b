"""python launch/preview.py --model MODEL --data FILE --limit 3"""

import json
import sys
from itertools import islice

from shardtune.configs.text import printable
from shardtune.configs.train import PreviewSettings
from shardtune.launch.console import command, say


@command("preview", PreviewSettings)
def main(settings: PreviewSettings) -> None:
    """Show samples as the model sees them, with the trained tokens between ⟦ and ⟧. Takes train's flags."""
    from shardtune.trainers.resolve import open_task

    green, plain = ("\033[1;32m", "\033[0m") if sys.stdout.isatty() else ("", "")
    for number, sample in enumerate(islice(open_task(settings).previews(), settings.limit or None), start=1):
        if settings.as_json:
            say(json.dumps(sample))
        else:
            mask = sample["loss_mask"]
            say(f"--- {number}. {sample['split']}: {len(mask)} tokens, {sum(mask)} trained")
            print(f"{printable(sample['prompt'])}{green}⟦{printable(sample['target'])}⟧{plain}\n")  # noqa: T201


if __name__ == "__main__":
    main()
