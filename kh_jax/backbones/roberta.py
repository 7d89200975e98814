"""RoBERTa and XLM-R: BERT's layers with other special tokens. Positions start at the padding id plus one."""

from collections.abc import Mapping
from typing import Any

from kh_jax.backbones.bert import Bert
from kh_jax.errors import UserError
from kh_jax.models.transformer.backbone import Backbone
from kh_jax.text.tokenizer import SpecialTokens


class Roberta(Bert):
    name = "roberta"
    model_types = ("roberta", "xlm-roberta")
    tokens = SpecialTokens("<s>", "</s>", "<unk>", encoder_adds_start=True)
    first_position = 2

    def settings(self, config: Mapping[str, Any], overrides: Backbone) -> dict[str, Any]:
        if config.get("pad_token_id", 1) != self.first_position - 1:
            raise UserError("Only a RoBERTa whose pad_token_id is 1 can be a backbone.")
        return super().settings(config, overrides)

    def weight_names(self, backbone: Backbone) -> dict[str, str]:
        return super().weight_names(backbone) | {
            "pool": "classifier.dense",
            "classify": "classifier.out_proj",
        }
