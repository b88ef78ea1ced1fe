"""JAX 0.10.2 and 0.11.0 miscompile some sums on a CPU, so no install may end up with them."""

import re
import tomllib

import jax
import numpy as np
import toy
from packaging.requirements import Requirement


def test_neither_the_package_nor_the_lock_takes_a_release_that_miscompiles():
    project = tomllib.loads((toy.ROOT / "pyproject.toml").read_text())["project"]
    (allowed,) = (r.specifier for r in map(Requirement, project["dependencies"]) if r.name == "jax")
    assert not list(allowed.filter(["0.10.2", "0.11.0"]))
    lock = (toy.ROOT / "requirements/lock.txt").read_text()
    locked = re.findall(r"^jax(?:lib)?==(\S+)", lock, re.MULTILINE)
    assert locked
    assert list(allowed.filter(locked)) == locked


def test_the_installed_release_sums_many_narrow_products_rightly():
    generator = np.random.default_rng(0)
    matrix, rows = (generator.normal(size=(n, 3)).astype(np.float32) for n in (3, 32_769))
    actual = jax.jit(jax.vmap(lambda row: ((matrix @ row) ** 2).sum()))(rows)
    np.testing.assert_allclose(actual, ((rows.astype(float) @ matrix.T) ** 2).sum(1), 1e-5)
