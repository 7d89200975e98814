"""The peer of headline_quality.py: a T5 fine-tuned with transformers, with the keyphrase in its prompt."""

import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from kh_jax.reading.record import Record

PROMPT = 'Write a headline with "{}": {}'


class Peer:
    """It gets a fused optimiser, batches of like length, and bfloat16 if `bfloat16`."""

    def __init__(self, name: str, source_length: int, seed: int, bfloat16: bool) -> None:
        torch.manual_seed(seed)
        self.random, self.source_length, self.bfloat16 = random.Random(seed), source_length, bfloat16
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.T5ForConditionalGeneration.from_pretrained(name)

    def _inputs(self, pairs: Sequence[tuple[str, str]]) -> Any:
        texts = [PROMPT.format(phrase, " ".join(article[:4000].split())) for phrase, article in pairs]
        return self.tokenizer(
            texts, truncation=True, max_length=self.source_length, padding=True, return_tensors="pt"
        )

    def _loss(self, records: Sequence[Record], phrases: Sequence[str]) -> torch.Tensor:
        labels = self.tokenizer([record.headline for record in records], padding=True, return_tensors="pt")
        inputs = self._inputs([(phrase, r.article) for phrase, r in zip(phrases, records, strict=True)])
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bfloat16):
            return self.model(
                **inputs, labels=labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
            ).loss

    def _batches(self, records: Sequence[Record], size: int) -> Iterator[list[Record]]:
        while True:
            shuffled = self.random.sample(list(records), len(records))
            for first in range(0, len(shuffled), 8 * size):
                pool = sorted(shuffled[first : first + 8 * size], key=lambda record: len(record.headline))
                groups = [pool[start : start + size] for start in range(0, len(pool), size)]
                yield from self.random.sample(groups, len(groups))

    def train(
        self, records: Sequence[Record], rate: float, batch_size: int, seconds: float
    ) -> dict[str, float]:
        """Warms up for a tenth of the time and decays to zero by its end. The clock starts after one step."""
        optimizer = torch.optim.AdamW(self.model.train().parameters(), rate, weight_decay=0.01, fused=True)
        done, started = 0.0, time.monotonic()
        for step, batch in enumerate(self._batches(records, batch_size)):
            optimizer.param_groups[0]["lr"] = rate * min(done / 0.1, (1 - done) / 0.9)
            self._loss(batch, [self.random.choice(record.keyphrases) for record in batch]).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                started = time.monotonic()
            if (done := (time.monotonic() - started) / seconds) >= 1:
                break
        self.model.eval()
        return {"examples": step * batch_size, "seconds": time.monotonic() - started}

    def validation_loss(self, records: Sequence[Record]) -> float:
        batches = [records[first : first + 20] for first in range(0, len(records), 20)]
        with torch.inference_mode():
            return sum(float(self._loss(rows, [r.keyphrases[0] for r in rows])) for rows in batches) / len(
                batches
            )

    def headlines(self, records: Sequence[Record], beam: int) -> list[list[str]]:
        """One for each of a record's keyphrases."""
        self.model.to(torch.bfloat16 if self.bfloat16 else torch.float32)
        pairs = [(phrase, record.article) for record in records for phrase in record.keyphrases]
        texts: list[str] = []
        for first in range(0, len(pairs), 16):
            with torch.inference_mode():
                ids = self.model.generate(
                    **self._inputs(pairs[first : first + 16]),
                    num_beams=beam,
                    max_new_tokens=28,
                    no_repeat_ngram_size=3,
                )
            texts += self.tokenizer.batch_decode(ids, skip_special_tokens=True)
        remaining = iter(texts)
        return [[next(remaining) for _ in record.keyphrases] for record in records]
