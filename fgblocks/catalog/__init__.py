"""The factories and presets that the entry points name."""
