"""Public import paths for class knowledge, places and video."""
