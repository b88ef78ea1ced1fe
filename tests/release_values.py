"""Small runs whose results depend on the seed. Run in a release, this file prints its results.

`fixtures/seeded-0.1.0.json` is what commit 6cfa9e3 printed.
"""

import json
import pathlib
import tempfile

import toy

DEEP = ["num_layers = 4", "dropout_rate = 0.1"]
RUNS = {
    "adafactor": {"learning_rate_schedule": 0.01},
    "microbatches": {
        **toy.SGD,
        "model_type": "lm",
        "microbatches": 2,
        "layers": {"drop_path": 0.2},
    },
}


def results(name, folder, data):
    model = toy.model(folder, data, DEEP, seed=5, **RUNS[name])
    model.train("toy", 4)
    weights = toy.weights(folder)
    return {
        "losses": toy.logged(folder, "loss"),
        "gradient_norms": toy.logged(folder, "gradient_norm"),
        "weights": [float(toy.rms(weights[weight])) for weight in sorted(weights)],
        "samples": model.generate(toy.INPUTS[:6], temperature=1.0, top_k=8, top_p=0.9, seed=2),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        root = pathlib.Path(temporary)
        toy.write_files(root)
        toy.mtf_model.register_task("toy", train=root / "train.csv")
        print(json.dumps({name: results(name, root / name, root) for name in RUNS}))
