"""The one scorer: the log-likelihood of given targets, for `score`, `eval` and the server."""
