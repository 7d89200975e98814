import shutil

import numpy as np
import pytest

from kh_jax import storage
from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.sections import Features
from kh_jax.data import shards
from kh_jax.data.cache_request import CacheRequest
from kh_jax.data.token_cache import is_cached, open_cache
from kh_jax.storage import checksums


@pytest.fixture
def request_(corpus, tiny_bert, tmp_path, monkeypatch):
    """Five shards of training examples, and one for validation."""
    monkeypatch.setattr(shards, "RECORDS_PER_SHARD", 10)
    monkeypatch.setattr("loky.cpu_count", lambda: 1)
    monkeypatch.setenv("KH_JAX_CACHE", str(tmp_path / "cache"))
    return CacheRequest(Features(source_length=24), read_tokenizer(tiny_bert), corpus)


@pytest.fixture
def written(monkeypatch):
    """The first id of each shard that is tokenised."""
    write, firsts = shards.write_shard, []

    def counting(records, *rest):
        firsts.append(records[0].id)
        return write(records, *rest)

    monkeypatch.setattr(shards, "write_shard", counting)
    return firsts


def contents(splits):
    by_split = {}
    for name, (split,) in splits.items():
        examples = split.load_first(None)
        rows = [examples.rows(feature, np.arange(len(split))) for feature in shards.FEATURES]
        by_split[name] = (
            [[ids.tolist() for ids in each] for each in rows],
            split.article_hashes().tolist(),
            split.counts,
        )
    return by_split


def folder_of(request):
    return storage.cache_folder("tokens") / request.key()


def test_shards_hold_what_one_file_would(request_, tmp_path, monkeypatch):
    sharded = open_cache(request_)
    monkeypatch.setattr(shards, "RECORDS_PER_SHARD", 100)
    monkeypatch.setenv("KH_JAX_CACHE", str(tmp_path / "other"))
    whole = open_cache(request_)
    assert sharded["train"][0].sizes.tolist() == [10, 10, 10, 10, 8] and len(whole["train"][0].sizes) == 1
    assert contents(sharded) == contents(whole)


def test_tokenising_goes_on_after_a_stop(request_, written, monkeypatch):
    write = shards.write_shard

    def stopping(*arguments):
        if len(written) == 3:
            raise KeyboardInterrupt
        return write(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shards, "write_shard", stopping)
        open_cache(request_)
    assert not is_cached(request_)
    assert len(open_cache(request_)["train"][0]) == 48 and len(written) == len(set(written)) == 6


def test_another_machine_fetches_and_hashes_only_the_shards_that_it_reads(
    request_, written, tmp_path, monkeypatch
):
    open_cache(request_)
    open_cache(request_, tmp_path / "shared")
    monkeypatch.setenv("KH_JAX_CACHE", str(tmp_path / "other"))
    digest, hashed = checksums.digest, set()
    monkeypatch.setattr(checksums, "digest", lambda file: hashed.add(str(file)[-64:]) or digest(file))
    (train,) = open_cache(request_, tmp_path / "shared")["train"]
    assert len(train.load([1, 4])) == 18 and len(written) == 6
    fetched = {file.name for file in folder_of(request_).iterdir()}
    assert len(fetched) == 2 and {name for name in hashed if "/" not in name} == fetched


def test_whichever_file_is_damaged_the_examples_are_the_same(request_, written):
    expected, folder = contents(open_cache(request_)), folder_of(request_)
    for file in [file for file in folder.iterdir() if file.suffix != ".lock"]:
        data = bytearray(original := file.read_bytes())
        data[-1] ^= 1
        file.write_bytes(data)
        written.clear()
        assert contents(open_cache(request_)) == expected and len(written) <= 1
        file.write_bytes(original)


def test_a_shard_that_the_shared_folder_has_lost_is_the_only_one_made_again(
    request_, written, tmp_path, monkeypatch
):
    expected = contents(open_cache(request_))
    lost = open_cache(request_, tmp_path / "shared")["train"][0].fetch(2).name
    (tmp_path / "shared" / request_.key() / lost).unlink()
    monkeypatch.setenv("KH_JAX_CACHE", str(tmp_path / "other"))
    written.clear()
    assert contents(open_cache(request_, tmp_path / "shared")) == expected and len(written) == 1


def test_a_cache_that_is_deleted_while_a_run_uses_it_is_made_again(request_):
    expected = contents(splits := open_cache(request_))
    shutil.rmtree(folder_of(request_))
    assert contents(splits) == expected


def test_the_command_builds_the_cache_that_training_uses(kh, corpus, tiny, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("KH_JAX_CACHE", "gs://shared/cache")
    arguments = "models/add_fuse_key", *tiny, "--data", corpus
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cheap machine"))
    assert "48 train and 5 validation examples" in kh("cache", *arguments).err
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "pod"))
    assert "Tokenising" not in kh("train", *arguments, "--out", tmp_path / "run", "--steps", 0).err


@pytest.mark.slow
@pytest.mark.parametrize("way", ["cores", "beam"])
def test_workers_write_the_same_cache(request_, tmp_path, monkeypatch, way):
    open_cache(request_)
    expected = (folder_of(request_) / "manifest.note").read_bytes()
    monkeypatch.setenv("KH_JAX_CACHE", str(tmp_path / way))
    if way == "beam":
        pytest.importorskip("apache_beam")
        monkeypatch.setenv("KH_JAX_BEAM", "--runner=FnApiRunner")
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    assert len(open_cache(request_)["train"][0].load_first(None)) == 48
    assert (folder_of(request_) / "manifest.note").read_bytes() == expected
