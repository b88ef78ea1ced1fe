"""The programs that generate: greedy decoding, sampling and beam search, with a KV cache."""
