"""The maths that blocks share."""
