"""The machine: files, downloads, and what is written for a person to read."""
