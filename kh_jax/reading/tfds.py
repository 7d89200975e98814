"""TensorFlow Datasets, imported when it is first needed."""

from types import ModuleType


def import_tfds() -> ModuleType:
    """TFDS, kept from looking for its public bucket. It loads TensorFlow only when asked to."""
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds
