"""`python -m mtf_model`, which is the `mtf-model` command."""

import sys

from mtf_model.cli import main

sys.exit(main())
