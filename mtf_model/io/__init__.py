"""Storage, caches, the Hub, text files, and what is written for a person to read."""
