"""Fitting in closed form, the one training loop, and the work built on them."""
