"""Rebuilds Colab's preinstalled packages in a temporary folder, and runs the notebooks there.

The versions are from googlecolab/backend-info, for the packages that this one uses and those that
the kernel loads. PyTorch is left out. The notebooks install the last commit, as they do in Colab.
Run this with Python 3.13, which is Colab's.
"""

import argparse
import os
import pathlib
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parents[2]
COMMON = """
    pip setuptools==80.10.2 ipykernel==6.17.1 ipython==7.34.0 jupyter_client==7.4.9 nbclient==0.10.4
    traitlets==5.7.1 numpy==2.1.3 scipy==1.16.3 pandas==2.2.3 matplotlib==3.10.0 pillow==11.3.0
    scikit-learn==1.6.1 psutil==5.9.5 requests==2.32.4 tqdm==4.67.3 nltk==3.9.1 gin-config==0.5.0
    chardet==5.2.0 keras==3.13.2 flax==0.11.2 editdistance==0.8.1 openpyxl==3.1.5
"""
IMAGES = {
    # The GPU image, at commit 003ff57 of that repository.
    "current": """
        jax==0.11.1 jaxlib==0.11.1 tensorflow==2.21.0 tensorflow-text==2.21.1 tf_keras==2.21.0
        tensorboard==2.21.0 protobuf==6.33.6 tensorflow-datasets==4.9.10 pyarrow==23.0.1
        transformers==5.21.0 huggingface_hub==1.33.0 tokenizers==0.23.3 sentencepiece==0.2.2
        jax-cuda13-plugin==0.11.1 jax-cuda13-pjrt==0.11.1 absl-py==2.0.0
    """,
    # A runtime may be pinned to an earlier image. Here JAX, its plugin and TensorFlow are too old.
    "2026-08": """
        jax==0.7.2 jaxlib==0.7.2 jax-cuda12-plugin==0.7.2 jax-cuda12-pjrt==0.7.2 protobuf==5.29.6
        tensorflow==2.20.0 tensorflow-text~=2.20.0 tf_keras~=2.20.0 tensorflow-datasets==4.9.9
        absl-py==1.4.0
    """,
}

RUN_A_NOTEBOOK = """
import sys, nbclient, nbformat
path, source, *settings = sys.argv[1:]
notebook = nbformat.read(path, as_version=4)
first = next(cell for cell in notebook.cells if cell.cell_type == "code")
first.source += "\\n".join(["", f"SOURCE = {source!r}", *settings])
# Colab's kernel has loaded these before the first cell.
notebook.cells.insert(0, nbformat.v4.new_code_cell("import numpy, pandas, matplotlib.pyplot"))
nbclient.NotebookClient(notebook, timeout=1800).execute()
for output in notebook.cells[-1].outputs:
    print(output.get("text") or output["data"]["text/plain"])
"""
CHECK_THE_VERSIONS = """
import importlib.metadata
versions = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
print(*(f"{name} {versions[name]}" for name in ("jax", "tensorflow", "numpy")), sep=", ")
stale = {n: v for n, v in versions.items() if n.startswith("jax-cuda") and v != versions["jax"]}
assert not stale, stale
"""


def check(image: str, settings: list[str], folder: pathlib.Path) -> None:
    uv, python = pathlib.Path(sys.executable).with_name("uv"), folder / "venv/bin/python"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables.update(
        PATH=f"{python.parent}:{os.environ['PATH']}",
        MTF_MODEL_CACHE=str(folder / "cache"),
        PIP_NO_COMPILE="0",  # pip reads this as "do not compile".
        NO_GCE_CHECK="true",
        TPU_SKIP_MDS_QUERY="1",
    )

    def run(*command: object) -> None:
        subprocess.run(list(map(str, command)), cwd=folder, env=variables, check=True)

    source = folder / "mtf_model.zip"
    run("git", "-C", ROOT, "archive", "--output", source, "HEAD")
    run(uv, "venv", "--quiet", "--python", sys.executable, folder / "venv")
    run(uv, "pip", "install", "--quiet", "--python", python, *f"{COMMON}{IMAGES[image]}".split())
    for name in ("finetune", "plan"):
        run(python, "-c", RUN_A_NOTEBOOK, ROOT / "notebooks" / f"{name}.ipynb", source, *settings)
    run(python, "-c", CHECK_THE_VERSIONS)
    print(f"{image}: both notebooks ran.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", choices=IMAGES, action="append", help="Default: each")
    parser.add_argument("--set", action="append", default=[], help="A setting, such as EPOCHS=1")
    flags = parser.parse_args()
    for image in flags.image or IMAGES:
        with tempfile.TemporaryDirectory() as folder:
            check(image, flags.set, pathlib.Path(folder))


if __name__ == "__main__":
    main()
