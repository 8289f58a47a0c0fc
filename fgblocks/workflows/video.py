"""Clips for two-stream models: RGB frames and optical flow, stacked on channels."""

from ..data.video import read_clip

__all__ = ["read_clip"]
