"""What a model is made of, and how a batch runs through it: steps, chains and combinators."""
