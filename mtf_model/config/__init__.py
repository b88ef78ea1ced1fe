"""Settings, gin files and their precedence, and the plan that follows from them."""
