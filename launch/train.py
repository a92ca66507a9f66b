"""torchrun --nproc_per_node 8 launch/train.py --deepspeed zero3 --model MODEL --data FILE"""

from shardtune.configs.extras import importing
from shardtune.configs.train import TrainSettings
from shardtune.launch.console import command


@command("train", TrainSettings)
def main(settings: TrainSettings) -> None:
    """Train a model, under torchrun or alone as one rank. With neither --model nor --data, run the demo."""
    with importing():
        from shardtune.trainers.run import run_training

    run_training(settings)


if __name__ == "__main__":
    main()
