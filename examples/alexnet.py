"""An AlexNet as a list of layers, trained in a pipeline on scikit-learn's 8 by 8 digits.

Usage: python examples/alexnet.py [STAGES]
"""

import sys
import tempfile
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from mtf_model import pipeline
from mtf_model.layers import AdamW
from mtf_model.pipeline import LayerSpec, PipelineModel

import mesh_tensorflow as mtf  # isort: skip
import tensorflow.compat.v1 as tf


class Convolution:
    def __init__(self, channels: int) -> None:
        self.channels = mtf.Dimension("channels", channels)

    def __call__(self, x: Any) -> Any:
        x = mtf.rename_dimension(x, x.shape.dims[-1].name, "input_channels")
        first_values = tf.variance_scaling_initializer(2.0)
        y = mtf.layers.conv2d(x, self.channels, filter_initializer=first_values)
        return y + pipeline.weight("bias", [self.channels], tf.zeros_initializer())


class Dense:
    def __init__(self, name: str, size: int) -> None:
        self.outputs = mtf.Dimension(name, size)

    def __call__(self, x: Any) -> Any:
        return mtf.layers.dense(x, self.outputs, reduced_dims=x.shape.dims[-1:])


def pool(x: Any) -> Any:
    return mtf.layers.max_pool2d(x, (2, 2))


def flatten(x: Any) -> Any:
    batch = x.shape.dims[0]
    return mtf.reshape(x, [batch, mtf.Dimension("features", x.size // batch.size)])


def dropout(x: Any) -> Any:
    return mtf.dropout(x, pipeline.is_training(), rate=0.2)


def cross_entropy(logits: Any, labels: Any) -> Any:
    return mtf.layers.softmax_cross_entropy_with_logits(logits, labels, logits.shape.dims[-1])


# The default layout rules split what is named d_ff over a mesh's model axis.
LAYERS = [
    *(LayerSpec(Convolution, 16), mtf.relu, pool),
    *(LayerSpec(Convolution, 48), mtf.relu, pool),
    *(LayerSpec(Convolution, 64), mtf.relu, LayerSpec(Convolution, 48), mtf.relu),
    *(LayerSpec(Convolution, 48), mtf.relu, flatten),
    *(dropout, LayerSpec(Dense, "d_ff", 128), mtf.relu),
    *(dropout, LayerSpec(Dense, "hidden", 128), mtf.relu),
    LayerSpec(Dense, "classes", 10),
]
INPUT_DIMS = ("height", "width", "channels")


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Returns the images and labels of Alpaydin and Kaynak's digits (UCI), shuffled."""
    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    return data.images[order, :, :, None] / 16, data.target[order]


def main(stages: int = 2) -> None:
    images, labels = digits()
    with tempfile.TemporaryDirectory() as folder:
        model = PipelineModel(
            folder,
            LAYERS,
            cross_entropy,
            INPUT_DIMS,
            pipeline_stages=stages,
            batch_size=64,
            optimizer=AdamW,
            learning_rate_schedule=0.001,
        )
        if stages > 1:
            print(model.plan(images, labels))
        model.train(images[300:], labels[300:], steps=300)
        accuracy = np.mean(model.predict(images[:300]).argmax(-1) == labels[:300])
    print(f"{accuracy:.1%} of 300 unseen digits are right.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
