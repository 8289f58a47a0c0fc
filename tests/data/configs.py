def config(rows=32, columns=32, mode="center", channels=3, **changes):
    """Preprocessing that leaves values in 0 to 1."""
    return {
        "input_size": (channels, rows, columns),
        "mean": (0.0,) * channels,
        "std": (1.0,) * channels,
        "interpolation": "bicubic",
        "crop_pct": 0.9 if mode == "center" else 1.0,
        "crop_mode": mode,
        **changes,
    }
