"""Data, training and the other jobs around a model. Heavy imports live only here."""
