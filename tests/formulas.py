"""A transformer written out as formulas, an example at a time, with no Mesh TensorFlow."""

import math

import jax
import jax.numpy as jnp
import numpy as np

HEADS = 4


class Formulas:
    """`options` are those of `Layers`, and `gelu`, `scaled_queries`, `smoothing` and `z_loss`."""

    def __init__(self, weights, tokens, **options):
        self.weights, self.tokens, self.option = weights, tokens, options.get

    def logits(self, inputs, targets):
        """Returns the logits that predict each of `targets`. A language model has no inputs."""
        name = "transformer" if inputs is None else "decoder"
        shifted = jnp.append(0, jnp.asarray(targets)[:-1])
        hidden = self.stack(
            name, shifted, None if inputs is None else self.stack("encoder", inputs)
        )
        if f"{name}/logits/kernel" in self.weights:
            logits = hidden @ self.weights[f"{name}/logits/kernel"]
        else:
            scale = hidden.shape[-1] ** -0.5 if self.option("scale_tied_logits", True) else 1
            logits = scale * hidden @ self.table(name, "embedding").T
        if self.option("mask_padded_vocabulary"):
            return logits[:, : self.tokens].at[:, 0].set(-1e30)
        return logits

    def summed_objective(self, inputs, targets):
        logits = self.logits(inputs, targets)
        log_probs = jax.nn.log_softmax(logits)
        spread = log_probs[:, 1:] if self.option("mask_padded_vocabulary") else log_probs
        smoothing = self.option("smoothing", 0)
        nats = -(1 - smoothing) * log_probs[np.arange(len(targets)), jnp.asarray(targets)]
        z_loss = self.option("z_loss", 1e-4) * jax.nn.logsumexp(logits, -1) ** 2
        return jnp.sum(nats - smoothing * spread.mean(-1) + z_loss)

    def table(self, stack, name):
        return self.weights.get(f"{stack}/{name}", self.weights.get(f"shared/{name}"))

    def stack(self, name, ids, memory=None):
        ids = jnp.asarray(ids)
        read = jnp.where(ids == 0, self.option("start_token", 0), ids)
        x = jnp.take(self.table(name, "embedding"), read, axis=0)
        if self.option("positions") == "learned":
            x += self.table(name, "positional_embedding")[: len(ids)]
        if self.option("token_types"):
            is_separator = ids == self.option("token_type_separator")
            kinds = jnp.minimum(
                jnp.cumsum(is_separator) - is_separator, self.option("token_types") - 1
            )
            x += jnp.take(self.weights[f"{name}/token_type_embedding"], kinds, axis=0)
        kinds = ["SelfAttention", *["EncDecAttention"] * (memory is not None), "DenseReluDense"]
        for block in range(2):
            for number, kind in enumerate(kinds):
                layer = f"{name}/block_{block:03}/layer_{number:03}"
                y = self.norm(layer, x)
                if kind == "DenseReluDense":
                    y = self.dense(f"{layer}/{kind}/wi", y)
                    y = jax.nn.gelu(y) if self.option("gelu") else jax.nn.relu(y)
                    y = self.dense(f"{layer}/{kind}/wo", y)
                elif kind == "SelfAttention":
                    y = self.attention(f"{layer}/{kind}", y, y, self.bias(name, block, len(ids)))
                else:
                    y = self.attention(f"{layer}/{kind}", y, memory, 0)
                x += y * self.weights.get(f"{layer}/layer_scale/scale", 1)
        return self.norm(name, x)

    def dense(self, name, x):
        return x @ self.weights[f"{name}/kernel"] + self.weights.get(f"{name}/bias", 0)

    def norm(self, scope, x):
        kind, given = self.option("norm"), self.option("norm_epsilon")
        if kind == "scale":
            size = jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), given or 1e-8)
            return self.weights[f"{scope}/scale_norm/scale"] * x / size
        if kind in (None, "rms"):
            epsilon = given or (1e-8 if kind else 1e-6)
            size = jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + epsilon)
            return self.weights[f"{scope}/rms_norm/scale"] * x / size
        x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + (given or 1e-5))
        if self.option("norm_scale", True):
            x *= self.weights[f"{scope}/layer_norm/scale"]
        return x + self.weights[f"{scope}/layer_norm/bias"] if self.option("norm_bias", True) else x

    def attention(self, scope, x, memory, bias):
        def heads(name, rows):
            matrix = self.weights[f"{scope}/{name}"].reshape(rows.shape[-1], HEADS, -1)
            return jnp.einsum("ld,dhc->lhc", rows, matrix) + self.weights.get(
                f"{scope}/{name}_bias", 0
            )

        q, k, v = heads("q", x), heads("k", memory), heads("v", memory)
        if self.option("positions") == "rotary" and x is memory:
            q, k = self.turned(q), self.turned(k)
        scale = q.shape[-1] ** -0.5 if self.option("scaled_queries") else 1
        weights = jax.nn.softmax(scale * jnp.einsum("lhc,mhc->hlm", q, k) + bias)
        mixed = jnp.einsum("hlm,mhc->lhc", weights, v).reshape(len(x), -1)
        output = mixed @ self.weights[f"{scope}/o"].reshape(-1, x.shape[-1])
        return output + self.weights.get(f"{scope}/o_bias", 0)

    def turned(self, x):
        half = x.shape[-1] // 2
        angles = np.outer(
            np.arange(len(x)), self.option("rotary_base") ** -(np.arange(half) / half)
        )
        pairs = (x[..., :half] + 1j * x[..., half:]) * np.exp(1j * angles)[:, None]
        return jnp.concatenate([pairs.real, pairs.imag], -1)

    def bias(self, stack, block, length):
        query, key = np.indices((length, length))
        visible = (key <= query) | (stack == "encoder")
        if self.option("sparse_attention") in ("all", "interspersed" * (block % 2)):
            window = self.option("sparse_window")
            visible &= (query // window == key // window) | (
                key < self.option("sparse_first_tokens")
            )
        bias = np.where(visible, 0, -np.inf)
        if self.option("positions", "relative") != "relative":
            return bias
        table = self.weights[f"{stack}/block_000/layer_000/SelfAttention/relative_attention_bias"]
        return bias + table[:, np.vectorize(bucket)(query - key, stack == "encoder")]


def bucket(behind, sees_ahead):
    """Returns T5's bucket, of 32, for a key that is this far behind its query."""
    count = 16 if sees_ahead else 32
    distance, exact = abs(behind) if sees_ahead else max(behind, 0), count // 2
    if distance >= exact:
        distance = exact + int(math.log(distance / exact) / math.log(128 / exact) * exact)
    return min(distance, count - 1) + count * bool(sees_ahead and behind < 0)
