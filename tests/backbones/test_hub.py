import errno
import types

import huggingface_hub.constants
import huggingface_hub.errors
import pytest

from kh_jax.backbones import hub
from kh_jax.errors import UserError


def test_offline_a_downloaded_model_lacks_the_files_that_were_not_downloaded(tmp_path, monkeypatch):
    """The cache is laid out as `snapshot_download` leaves it, with no marker for absent files."""
    (model := tmp_path / "models--maker--tiny/snapshots/abc").mkdir(parents=True)
    (model / "config.json").write_text("{}")
    (model.parents[1] / "refs").mkdir()
    (model.parents[1] / "refs/main").write_text("abc")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert hub.find_file("maker/tiny", "config.json") == model / "config.json"
    assert hub.find_file("maker/tiny", "tokenizer.json") is None
    with pytest.raises(UserError, match="maker/other"):
        hub.find_file("maker/other", "config.json")


def test_a_gated_model_is_said_to_be_gated(monkeypatch):
    def refuse(_):
        response = types.SimpleNamespace(status_code=401, headers={}, request=None)
        raise huggingface_hub.errors.GatedRepoError(
            "401 Client Error.\n\nAccess is restricted.", response=response
        )

    monkeypatch.setattr(huggingface_hub, "model_info", refuse)
    with pytest.raises(UserError, match=r"is gated.*HF_TOKEN.*Access is restricted"):
        hub.find_file("maker/gated", "config.json")


def test_a_full_disk_is_not_an_error_to_retry(monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "model_info", fail)
    with pytest.raises(UserError, match="No space left") as raised:
        hub.find_file("maker/large", "config.json")
    assert type(raised.value) is UserError
