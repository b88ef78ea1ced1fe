"""From files and seqio tasks to batches, and the vocabularies that tokenize them."""
