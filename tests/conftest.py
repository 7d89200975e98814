import gc
import importlib.metadata
import json
import os
import pkgutil

import pytest

from tests import toy

# `make test-gpu` leaves this file out.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["NO_GCE_CHECK"] = "true"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
# The models here are so small that optimising them takes longer than running them.
_FLAGS = "--xla_backend_optimization_level=0"
if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later releases abort at this flag.
    _FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", _FLAGS)
# At Python's usual pace, collecting garbage among JAX's and TensorFlow's objects takes a tenth of the time.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps the tests out of the user's cache. They run Tasks in this process, which spares a
    TensorFlow import for each; tests that start the command as a process cover the usual way."""

    import jax

    from kh_jax.devices import compiling

    def call_here(function, task, corpus, *arguments):
        return pkgutil.resolve_name(f"kh_jax.tasks.{function}")(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KH_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Else the first command would have this process cache each of the tests' own small operations.
        compiling.use_cache()
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
        patch.setattr("kh_jax.devices.task_process.call", call_here)
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """48 training, 5 validation and 6 test stories, with keyphrases from their headlines."""
    from kh_jax.corpus.prepare import prepare

    folder = tmp_path_factory.mktemp("corpus")
    stories = toy.write_jsonl(folder / "stories.jsonl", toy.stories(59))
    return prepare(
        [stories], folder / "corpus", validation_size=5, test_size=6, keyphrases="headline"
    ).location


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """The same stories with a rejected headline, which names another country, and with weights of 1 to 3."""
    from kh_jax.corpus.prepare import prepare

    folder = tmp_path_factory.mktemp("pairs")
    rows = [
        story
        | {"weight": 1 + n % 3, "worse": f"{toy.ACTORS[n % 2]} said {story['headline'].partition(' ')[2]}"}
        for n, story in enumerate(toy.stories(59))
    ]
    file, columns = (
        toy.write_jsonl(folder / "stories.jsonl", rows),
        {"weight_column": "weight", "rejected_column": "worse"},
    )
    return prepare(file, folder / "corpus", validation_size=5, test_size=6, **columns).location


@pytest.fixture(scope="session")
def tiny_bert(tmp_path_factory):
    return toy.write_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    return toy.write_t5(tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="session")
def tiny_checker(tmp_path_factory):
    return toy.write_checker(tmp_path_factory.mktemp("checker"))


@pytest.fixture(scope="session")
def tiny(tiny_bert):
    """Arguments for `train` that stand in for a size."""
    return toy.size_arguments(tiny_bert)


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, corpus, tiny):
    """An add_fuse_key run that has learnt the toy stories. Copy it before changing it."""
    from kh_jax.cli.main import main

    run = str(tmp_path_factory.mktemp("trained") / "run")
    assert (
        main(["train", "models/add_fuse_key", *tiny, "--data", corpus, "--out", run, "--steps", "300"]) == 0
    )
    return run


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """A folder in the place of every bucket, so that no test asks a real one."""
    import tensorstore
    from etils import epath
    from fsspec.implementations.local import LocalFileSystem

    class InFolder(LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(str(path).replace("gs://", f"{tmp_path}/buckets/"))

    files = InFolder(auto_mkdir=True)
    monkeypatch.setattr(epath.backend.fsspec_backend, "_get_filesystem", lambda _: files)
    # Leases go through TensorStore, which has a client of its own.
    leases = tensorstore.KvStore.open("memory://").result()
    monkeypatch.setattr("kh_jax.storage.locks._open_store", lambda url: leases / url.removeprefix("gs://"))
    (tmp_path / "buckets").mkdir()
    return tmp_path / "buckets"


@pytest.fixture
def kh(capsys):
    """Runs a command in this process, and checks its status. The result has `out`, `err` and `rows`."""
    from kh_jax.cli.main import main

    class Result:
        def __init__(self, *arguments, status=0):
            capsys.readouterr()
            found = main([str(argument) for argument in arguments])
            self.out, self.err = capsys.readouterr()
            assert found == status, self.err

        @property
        def rows(self):
            return [json.loads(line) for line in self.out.splitlines()]

    return Result
