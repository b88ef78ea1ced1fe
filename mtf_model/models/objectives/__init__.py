"""Training objectives, one to a file. docs/guides/extend.md shows how to write one.

An objective is a function of a `microbatch.Microbatch`. It runs the model, and returns that
microbatch's share of the loss. The setting `loss_fn` chooses it. The default is `cross_entropy`,
or `distillation` with a teacher, or `dpo` for chosen and rejected answers, or `grpo` for a reward.
"""
