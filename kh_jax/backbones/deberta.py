"""The settings and weight names of DeBERTa-v3. It is used only to check headlines, and is not trainable."""

from collections.abc import Mapping
from typing import Any

from kh_jax.backbones.bert import Bert
from kh_jax.errors import UserError
from kh_jax.models.transformer.backbone import Backbone

# The config entries that distinguish v3 from other models of the type "deberta-v2".
_V3 = {"position_biased_input": False, "share_att_key": True, "norm_rel_ebd": "layer_norm"}


class Deberta(Bert):
    name = "deberta"
    model_types = ("deberta-v2",)

    def settings(self, config: Mapping[str, Any], overrides: Backbone) -> dict[str, Any]:
        if (
            not _V3.items() <= config.items()
            or config.get("conv_kernel_size")
            or config.get("type_vocab_size")
        ):
            raise UserError(f"{overrides.name} is a DeBERTa, but not of version 3.")
        settings = super().settings(config, overrides)
        distance = config.get("max_relative_positions", -1)
        return settings | {
            "relative_buckets": config["position_buckets"],
            "relative_distance": distance if distance > 0 else settings["positions"],
        }

    def weight_names(self, backbone: Backbone) -> dict[str, str]:
        blocks = {
            ours.removeprefix("encoder/"): theirs + ("_proj" if ".self." in theirs else "")
            for ours, theirs in super().weight_names(backbone).items()
            if ours.startswith("encoder/")
        }
        return blocks | {
            "embeddings/words": "embeddings.word_embeddings",
            "input_norm": "embeddings.LayerNorm",
            "positions": "encoder.rel_embeddings",
            "position_norm": "encoder.LayerNorm",
            "pool": "pooler.dense",
            "classify": "classifier",
        }
