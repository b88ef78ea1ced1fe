"""Vocabularies and tokenizers: from text to ids and back."""
