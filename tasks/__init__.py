"""The only code that imports TensorFlow: reading and scoring seqio Tasks, and reading TensorFlow
checkpoints."""

import os

# TensorFlow would otherwise ask a cloud metadata server for credentials, even for local files. A Task
# that reads `gs://` through TensorFlow on a cloud machine needs NO_GCE_CHECK=false.
os.environ.setdefault("NO_GCE_CHECK", "true")
