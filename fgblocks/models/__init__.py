"""Building, training, calibrating and saving whole models."""
