"""The only place that patches another library or reaches past its public names.

Patches live in memory; no installed file is edited. `install` arranges for each one to be
applied when its library is first imported, so importing `mtf_model` loads none of them.
Temporary patches go through `replacing`, so that only the thread that makes one sees it.
"""

from mtf_model.compat import import_hook, lazy_imports, process, quiet, repairs, t5_repairs


def install() -> None:
    """Makes tensorflow_estimator, mesh_tensorflow, gin.tf, seqio and t5 importable."""
    for large in ("tensorflow", "jax", "seqio"):
        import_hook.around(large, process.importing)
    import_hook.around("tensorflow", lazy_imports.without_keras)
    for registrant in ("t5", t5_repairs.MODULE):
        import_hook.around(registrant, t5_repairs.registering_late)
    import_hook.before("tensorflow_estimator", repairs.restore_removed_internals)
    for dependent in ("mesh_tensorflow", "gin.tf", "t5"):
        import_hook.before(dependent, repairs.restore_public_names)
    import_hook.instead("gin.tf", repairs.gin_tf_without_distutils)
    import_hook.around("mesh_tensorflow.transformer.utils", repairs.lending_pkg_resources)
    import_hook.instead("t5.models", t5_repairs.models_without_torch)
    import_hook.after("seqio.vocabularies", t5_repairs.redirect)
    import_hook.after("t5.data", t5_repairs.restore_sentencepiece_model_path)
    for reader in (
        "mesh_tensorflow.simd_mesh_impl",
        "mesh_tensorflow.transformer.utils",
        "cloud_tpu_client.client",
    ):
        import_hook.after(reader, repairs.read_without_parsing)
    # On some processors TensorFlow announces oneDNN as it loads, before it has read its log level.
    for announcer in ("tensorflow", "tensorflow.python.profiler.profiler_client"):
        import_hook.around(announcer, quiet.quiet_native_writes)
    import_hook.around("libtpu", quiet.quiet_libtpu)
