"""Class embeddings from tables, knowledge-base triples and text, for the `semantic` block."""

from ..data.knowledge import from_corpus, from_table, from_texts, from_triples, from_word_vectors

__all__ = ["from_corpus", "from_table", "from_texts", "from_triples", "from_word_vectors"]
