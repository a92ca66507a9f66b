"""Dialogues: items -> samples -> token ids -> prefix trees."""
