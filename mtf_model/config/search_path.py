"""Where gin files are found: by path, among our presets, or among t5's and Mesh TensorFlow's."""

import importlib.util
import os
import pathlib

from mtf_model.compat import gin_internals
from mtf_model.errors import UsageError, suggestion
from mtf_model.system import confinement, storage


def _folder_of(package: str) -> pathlib.Path:
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{package} is not installed")
    return pathlib.Path(spec.origin).parent


# A wheel carries the checkout's gin/ folder inside the package.
_INSTALLED_PRESETS = _folder_of("mtf_model") / "presets"
PRESETS = (
    _INSTALLED_PRESETS if _INSTALLED_PRESETS.is_dir() else _folder_of("mtf_model").parent / "gin"
)
T5_FILES = _folder_of("t5") / "models" / "gin"
MESH_TENSORFLOW_FILES = _folder_of("mesh_tensorflow") / "transformer" / "gin"
FOLDERS = (str(PRESETS), str(T5_FILES), str(MESH_TENSORFLOW_FILES))
DEFAULTS = str(MESH_TENSORFLOW_FILES / "defaults.gin")


def presets() -> list[str]:
    return sorted(path.name for path in PRESETS.glob("*.gin"))


def find(name: str, beside: str | None = None) -> str:
    """Returns the path of a gin file. `.gin` may be left off.

    Args:
        name: A path, or a name on the search path.
        beside: The file that includes it, whose folder is searched as well.
    """
    folders = [*gin_internals.search_paths(), *FOLDERS]
    if beside:
        folders.insert(1, os.path.dirname(beside))
    name = storage.as_path(name)
    candidates = [os.path.join(folder, name) for folder in folders]
    if os.path.dirname(name) in ("gin", "models"):
        candidates.append(str(PRESETS / os.path.basename(name)))
    for path in [name] if not storage.is_local(name) else candidates:
        for found in (path, f"{path}.gin"):
            if found != beside and storage.exists(found) and not storage.is_directory(found):
                return found

    known = presets() + [str(path.relative_to(T5_FILES)) for path in T5_FILES.rglob("*.gin")]
    included = f", which {beside} includes," if beside else ""
    raise UsageError(
        f"The gin file {name!r}{included} is not a file, a preset or one of t5's."
        f"{suggestion(name, known)} The presets are: {', '.join(presets())}."
    )


def find_for_a_directory(name: str, config: str, beside: str) -> str:
    """Returns the path of a file that a directory's `config` includes, directly or not.

    It must be one of the libraries' gin files, or lie in the directory.
    """
    is_a_presets = any(confinement.is_inside(beside, library) for library in FOLDERS)
    # A Hugging Face model's config is made here, and so has no folder.
    own = [os.path.dirname(config)] if storage.exists(config) and not is_a_presets else []
    file = name.removesuffix(".gin") + ".gin"
    if confinement.is_relative(name):
        paths = [confinement.to_read(folder, file) for folder in own]
        paths += [os.path.join(library, file) for library in FOLDERS]
        if os.path.dirname(name) in ("gin", "models"):
            paths.append(str(PRESETS / os.path.basename(file)))
        for path in paths:
            if path != beside and storage.exists(path):
                return path
    raise UsageError(
        f"{beside} includes {name!r}. A directory's config may include only a preset, one of t5's "
        "files, or a .gin file in the directory. Copy it there, or remove the line."
    )
