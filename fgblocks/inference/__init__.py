"""Use a saved model: evaluate, predict, embed, search and export."""
