"""Opens a model: joins its settings, plan, vocabulary, network and weights for one call."""
