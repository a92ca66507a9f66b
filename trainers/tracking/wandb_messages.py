"""What wandb would print. WANDB_SILENT must not hide its warnings, which are the only sign that it has given up."""

import logging

import wandb

log = logging.getLogger(__name__)


class WandbMessages:
    has_given_up = False

    def listen(self) -> None:
        self.usual = wandb.setup().settings
        wandb.termsetup(wandb.Settings(silent=True), self)

    def stop(self) -> None:
        wandb.termsetup(self.usual, None)

    def info(self, msg: str) -> None:
        if not self.usual.silent:
            log.info("%s", msg)

    def warning(self, msg: str) -> None:
        self.has_given_up |= "Fatal error while uploading" in msg
        log.warning("%s", msg.replace("WARNING ", "", 1))

    error = warning
