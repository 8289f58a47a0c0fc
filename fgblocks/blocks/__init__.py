"""Standalone modules, one idea a file. They know nothing of specs."""
