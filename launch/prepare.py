"""python launch/prepare.py --data corpus.jsonl --tokenizer gpt2 --output_dir shards"""

from shardtune.configs.tokens import PrepareSettings
from shardtune.launch.console import command, say


@command("prepare", PrepareSettings)
def main(settings: PrepareSettings) -> None:
    """Tokenise text into shards named NAME_train_000001.npy, with an end-of-text token after each document."""
    from shardtune.data.tokens.preparation import prepare_shards

    made = prepare_shards(settings)
    dropped = "".join(f", {count:,} dropped as {reason}" for reason, count in made.dropped.items())
    say(f"Documents: {made.documents:,}{dropped}")
    say(f"Shards: {len(made.shards):,} of {made.dtype}, from {settings.output_dir / made.shards[0].file}")
    say(f"Total tokens: {made.total_tokens:,}")


if __name__ == "__main__":
    main()
