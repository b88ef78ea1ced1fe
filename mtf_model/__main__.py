"""`python -m mtf_model`: runs a script written for t5 with no edit, or else is `mtf-model`."""

import os
import runpy
import sys

from mtf_model.cli import main
from mtf_model.compat import lazy_imports

if sys.argv[1:] and sys.argv[1].endswith(".py"):
    del sys.argv[0]
    if not os.path.isfile(sys.argv[0]):
        print(f"There is no script {sys.argv[0]!r}. Check the path.", file=sys.stderr)
        sys.exit(2)
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    lazy_imports.install()
    runpy.run_path(sys.argv[0], run_name="__main__")
else:
    sys.exit(main())
