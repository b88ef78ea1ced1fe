"""Runs the program that is exported in this folder. It needs JAX and flatbuffers, and no more.

from program import Program

program = Program(FOLDER)
outputs = program({"inputs": ids})
"""

import functools
import json
import math
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SIDES = {"inputs", "targets"}


class Program:
    """An exported program, with its variables on the devices.

    Attributes:
        about: The contents of `program.json`. Its `features` has the shape and dtype of each input.
            `longer_features` has the same for the programs that take longer rows.
        step: The number of updates so far. A train program adds one with each call.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        platform: str | None = None,
        variables: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        """`platform` is "cpu", "cuda" or "tpu". `variables` take the place of `variables.npz`."""
        self._folder = folder = pathlib.Path(folder)
        self.about = json.loads((folder / "program.json").read_text())
        self.step: int = self.about["step"]
        self._platform = platform = platform or jax.export.default_export_platform()
        self._trains = self.about["program"] == "train"
        self._loaded = functools.cache(self._load)
        _, (buffers, *_) = self._loaded(0)

        values = np.load(folder / "variables.npz") if variables is None else variables
        self._buffers, self._contents = {}, self.about["buffers"][platform]
        for name, buffer in self._contents.items():
            members = [values[member].astype(buffer["dtype"]) for member in buffer["variables"]]
            whole = np.stack(members) if len(members) > 1 else members[0]
            self._buffers[name] = jax.device_put(whole, buffers[name])

    def __call__(
        self, features: Mapping[str, Any], seed: int | None = None
    ) -> dict[str, jax.Array]:
        """Returns the outputs for a batch. `seed` keys dropout and sampling.

        Its default is the run's. A program that samples also takes `draws`, `temperature` and
        `top_p` as features, if they are given. To decode or score, rows may have any length up to
        that of the longest program.
        """
        seed = self.about["seed"] if seed is None else seed
        number, wanted = self._shortest_for(features)
        rows, rows_at_once = (
            next(iter(each.values()))["shape"][0] for each in (self.about["features"], wanted)
        )
        if sampling := self.about.get("sampling"):
            steps = wanted["draws"]["shape"][1]
            draws = [
                np.random.default_rng([seed, n]).random(steps, np.float32) for n in range(rows)
            ]
            options = {name: np.full(rows, value) for name, value in sampling.items()}
            features = {"draws": draws, **options, **features}
        batch = {name: np.asarray(features[name], each["dtype"]) for name, each in wanted.items()}
        if self._trains:
            (self._buffers, outputs), self.step = self._run(0, batch, seed), self.step + 1
            return dict(outputs)
        for side in batch.keys() & _SIDES:
            room = wanted[side]["shape"][1] - batch[side].shape[1]
            batch[side] = np.pad(batch[side], [(0, 0), (0, room)])
        parts = [
            self._run(number, {name: x[n : n + rows_at_once] for name, x in batch.items()}, seed)
            for n in range(0, rows, rows_at_once)
        ]
        return {name: jnp.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _shortest_for(self, features: Mapping[str, Any]) -> tuple[int, Mapping[str, Any]]:
        """Returns the number of the shortest program that holds a batch, and its features."""
        usual, shapes = self.about["features"], {n: list(np.shape(x)) for n, x in features.items()}
        needed = usual.keys() if self._trains else usual.keys() & _SIDES

        def holds(program: Mapping[str, Any], name: str) -> bool:
            given, exact = shapes.get(name, []), usual[name]["shape"]
            if self._trains or name not in _SIDES:
                return bool(given == exact)
            return (
                len(given) == 2 and given[0] == exact[0] and given[1] <= program[name]["shape"][1]
            )

        for number, program in enumerate([usual, *self.about["longer_features"]]):
            if shapes.keys() <= usual.keys() and all(holds(program, n) for n in {*needed, *shapes}):
                return number, program
        most = {n: [each["shape"][0], *program[n]["shape"][1:]] for n, each in usual.items()}
        raise ValueError(
            f"The features have the shapes {shapes}, and the program takes {most}. Pad them with "
            "zeros, or export it with another batch_size or sequence_length."
        )

    def _run(self, number: int, batch: Mapping[str, np.ndarray], seed: int) -> Any:
        call, (_, *shardings) = self._loaded(number)
        inputs = [batch, np.int32(self.step), np.int32(seed)]
        return call(self._buffers, *jax.device_put(inputs, shardings))

    def _load(self, number: int) -> tuple[Any, Any]:
        """Returns one of the programs as a function, and the shardings of its arguments."""
        name = f"{self._platform}.{number}" if number else self._platform
        exported = jax.export.deserialize(
            bytearray((self._folder / f"{name}.stablehlo").read_bytes())
        )
        shardings = exported.in_shardings_jax(self._mesh(self._platform))
        call = jax.jit(exported.call, donate_argnums=[0] if self._trains else [])
        return call, jax.tree.unflatten(exported.in_tree, shardings)[0]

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
