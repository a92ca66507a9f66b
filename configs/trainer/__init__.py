"""The names of the Hugging Face Trainer, TRL and peft, as settings of ours."""
