"""TensorFlow Datasets, imported when it is first needed."""

from types import ModuleType


def import_tfds() -> ModuleType:
    """Imports TFDS, with its look-ups in its public GCS bucket turned off. This does not load TensorFlow."""
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds
