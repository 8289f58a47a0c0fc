"""How examples are labelled, batched, given a loss and scored."""
