"""python launch/predict.py --model outputs/RUN/model --data new_rows.csv --output predictions.csv"""

from shardtune.configs.features import PredictSettings
from shardtune.launch.console import command, say


@command("predict", PredictSettings)
def main(settings: PredictSettings) -> None:
    """Run a feature model on new rows, and write a class, values or a mask for each."""
    from shardtune.trainers.checkpoints.run_folder import check_exported
    from shardtune.trainers.features.predict import write_predictions

    check_exported(settings.model)
    rows = write_predictions(settings)
    if settings.output:
        say(f"{rows:,} predictions in {settings.output}")


if __name__ == "__main__":
    main()
