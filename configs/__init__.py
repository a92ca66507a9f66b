"""Typed settings, DeepSpeed presets and the demo."""
