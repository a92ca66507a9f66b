"""python launch/preview.py --model MODEL --data FILE --limit 3"""

import json
import sys
from itertools import islice

from shardtune.configs.commands import PreviewSettings
from shardtune.configs.text import printable
from shardtune.launch.console import command, say


@command("preview", PreviewSettings)
def main(settings: PreviewSettings) -> None:
    """Show samples as the model sees them, with the trained tokens between ⟦ and ⟧. Takes train's flags."""
    from shardtune.trainers.checkpoints.serving import with_model_to_use
    from shardtune.trainers.resolve import open_source

    settings, _held = with_model_to_use(settings)
    green, plain = ("\033[1;32m", "\033[0m") if sys.stdout.isatty() else ("", "")

    def marked(text: str) -> str:
        return f"{green}⟦{printable(text)}⟧{plain}"

    for number, sample in enumerate(islice(open_source(settings).previews(), settings.limit or None), start=1):
        if settings.as_json:
            say(json.dumps(sample))
        else:
            mask, weight = sample["loss_mask"], f", weight {sample['weight']:g}" if "weight" in sample else ""
            say(f"--- {number}. {sample['split']}: {len(mask)} tokens, {sum(mask)} trained{weight}")
            for name in sample.get("images", ()):
                say(f"picture: {name}")
            if "rejected" in sample:
                rest = f"\nchosen:   {marked(sample['chosen'])}\nrejected: {marked(sample['rejected'])}"
            else:
                stretches = enumerate(sample.get("stretches", [sample["target"]]))  # trained and not, in turn
                rest = "".join(printable(text) if index % 2 else marked(text) for index, text in stretches)
            print(f"{printable(sample['prompt'])}{rest}\n")  # noqa: T201


if __name__ == "__main__":
    main()
