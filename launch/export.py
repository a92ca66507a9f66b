"""python launch/export.py --checkpoint RUN/checkpoints/step-000120 --output_dir MODEL"""

from shardtune.configs.train import ExportSettings
from shardtune.launch.console import command


@command("export", ExportSettings)
def main(settings: ExportSettings) -> None:
    """Turn a checkpoint into a model folder. It needs no GPU, no torchrun and no data."""
    from shardtune.trainers.export import export_checkpoint

    checkpoint = export_checkpoint(settings)
    print(f"The model of step {checkpoint.state.progress.step} is in {settings.output_dir}")


if __name__ == "__main__":
    main()
