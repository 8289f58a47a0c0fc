"""Finding and reading photos, tables, sets and video; their views; stored features."""
