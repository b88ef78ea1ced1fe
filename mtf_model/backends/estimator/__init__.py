"""The `estimator` runtime: each graph runs in a `TPUEstimator`, on a TPU, GPUs or the CPU."""
