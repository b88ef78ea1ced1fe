"""A program that rewrites a PyTorch `.bin` file as safetensors: `unpickle.py SOURCE TARGET`.

It runs in a process of its own, and needs only torch and safetensors.
"""

import importlib
import sys

# Before this release, a file could run code in spite of `weights_only` (CVE-2025-32434).
_OLDEST_TORCH = "2.6"


def main(source: str, target: str) -> str | None:
    """Returns what went wrong, if anything did."""
    torch, safetensors = map(importlib.import_module, ("torch", "safetensors.torch"))
    if torch.__version__ < _OLDEST_TORCH:  # torch's own class compares these as versions.
        return f"torch {torch.__version__} cannot read it safely, and {_OLDEST_TORCH} can"
    try:
        tensors = torch.load(source, map_location="cpu", weights_only=True)
    except Exception:  # torch's message would suggest turning `weights_only` off.
        return "it is damaged, or holds objects other than tensors, which could run code"
    if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
        return "it holds more than tensors by name"
    # Tied tensors share their memory, which safetensors refuses.
    safetensors.save_file({name: t.contiguous().clone() for name, t in tensors.items()}, target)
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
