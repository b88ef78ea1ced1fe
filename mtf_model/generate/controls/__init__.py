"""What an output may be: its length, its start, its end, and the words or pattern that it has."""
