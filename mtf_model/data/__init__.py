"""From files and seqio tasks to batches, and the vocabularies that tokenize them."""

OBJECTIVES = ("span_corruption", "prefix_lm", "lm", "ul2", "dpo", "grpo")
