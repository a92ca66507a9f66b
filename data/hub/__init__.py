"""The Hugging Face hub: commits, the files of models, and data sets."""
