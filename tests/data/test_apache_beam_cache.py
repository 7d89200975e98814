import pytest

from kh_jax.backbones.tokenizers import read_tokenizer
from kh_jax.config.sections import Features
from kh_jax.data import apache_beam_cache as beam_cache
from kh_jax.data import token_cache


@pytest.mark.slow
def test_beam_writes_the_same_token_cache(corpus, tiny_bert, tmp_path, monkeypatch):
    pytest.importorskip("apache_beam")
    monkeypatch.setattr(beam_cache, "RECORDS_PER_PART", 20)
    request = token_cache.CacheRequest(Features(source_length=24), read_tokenizer(tiny_bert), corpus)
    found = []
    for name, options in (("plain", ""), ("beam", "--runner=FnApiRunner")):
        monkeypatch.setenv("KH_JAX_CACHE", str(tmp_path / name))
        monkeypatch.setenv("KH_JAX_BEAM", options)
        assert len(token_cache.open_cache(request)["train"][0]) == 48
        folder = tmp_path / name / "tokens" / request.key()
        found.append({str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()})
    assert found[0] == found[1]
