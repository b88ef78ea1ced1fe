"""Gives a process the mock buckets when it imports TensorFlow, which is otherwise left to it."""

import os

import wrapt

wrapt.register_post_import_hook(
    lambda library: library.register_filesystem_plugin(os.environ["MOCK_BUCKETS_PLUGIN"]),
    "tensorflow.python.framework.load_library",
)
