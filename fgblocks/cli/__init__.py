"""Arguments and printing. Commands import their work late, so that help needs no torch."""
