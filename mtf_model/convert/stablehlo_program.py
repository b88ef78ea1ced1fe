"""Runs the program that is exported in this folder. It needs JAX and flatbuffers, and no more.

from program import Program

program = Program(FOLDER)
outputs = program({"inputs": ids})
"""

import json
import math
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np


class Program:
    """An exported program, with its variables on the devices.

    Attributes:
        about: The contents of `program.json`. Its `features` has the shape and dtype of each input.
        step: The number of updates so far. A train program adds one with each call.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        platform: str | None = None,
        variables: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`platform` is "cpu", "cuda" or "tpu". `variables` take the place of `variables.npz`."""
        folder = pathlib.Path(folder)
        self.about = json.loads((folder / "program.json").read_text())
        self.step: int = self.about["step"]
        platform = platform or jax.export.default_export_platform()
        exported = jax.export.deserialize(
            bytearray((folder / f"{platform}.stablehlo").read_bytes())
        )
        shardings = exported.in_shardings_jax(self._mesh(platform))
        (buffers, *self._shardings), _ = jax.tree.unflatten(exported.in_tree, shardings)

        values = np.load(folder / "variables.npz") if variables is None else variables
        self._buffers, self._contents = {}, self.about["buffers"][platform]
        for name, buffer in self._contents.items():
            members = [values[member].astype(buffer["dtype"]) for member in buffer["variables"]]
            whole = np.stack(members) if len(members) > 1 else members[0]
            self._buffers[name] = jax.device_put(whole, buffers[name])
        self._trains = self.about["program"] == "train"
        self._call = jax.jit(exported.call, donate_argnums=[0] if self._trains else [])

    def __call__(
        self, features: Mapping[str, Any], seed: int | None = None
    ) -> dict[str, jax.Array]:
        """Returns the outputs for a batch. `seed` keys dropout and sampling.

        Its default is the run's. A program that samples also takes `draws`, `temperature` and
        `top_p` as features, if they are given.
        """
        wanted, seed = self.about["features"], self.about["seed"] if seed is None else seed
        if sampling := self.about.get("sampling"):
            rows, steps = wanted["draws"]["shape"]
            draws = [
                np.random.default_rng([seed, n]).random(steps, np.float32) for n in range(rows)
            ]
            options = {name: np.full(rows, value) for name, value in sampling.items()}
            features = {"draws": draws, **options, **features}
        shapes = {name: list(np.shape(value)) for name, value in features.items()}
        if shapes != (exported := {name: each["shape"] for name, each in wanted.items()}):
            raise ValueError(
                f"The features have the shapes {shapes}, and the program takes {exported}. Pad "
                "them with zeros, or export it with another batch_size or sequence_length."
            )
        batch = {name: np.asarray(value, wanted[name]["dtype"]) for name, value in features.items()}
        inputs = [batch, np.int32(self.step), np.int32(seed)]
        outputs = self._call(self._buffers, *jax.device_put(inputs, self._shardings))
        if self._trains:
            (self._buffers, outputs), self.step = outputs, self.step + 1
        return dict(outputs)

    def variables(self) -> dict[str, np.ndarray]:
        """Returns the variables as they are now, under their names in a checkpoint."""
        found: dict[str, np.ndarray] = {}
        for name, buffer in self._contents.items():
            value, names = np.array(self._buffers[name]), buffer["variables"]
            found.update(zip(names, value if len(names) > 1 else [value], strict=True))
        return found

    def _mesh(self, platform: str) -> jax.sharding.Mesh:
        axes, devices = self.about["mesh"], jax.devices(platform)
        if len(devices) < (count := math.prod(axes.values())):
            raise ValueError(
                f"The program is for the mesh {axes}, and there are {len(devices)} {platform} "
                f"devices. Run it where there are {count}, or export it with another mesh_shape."
            )
        kinds = (jax.sharding.AxisType.Auto,) * len(axes)
        return jax.make_mesh([*axes.values()], [*axes], kinds, devices=devices[:count])
