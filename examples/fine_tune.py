"""Fine-tunes a small language model on a packed mixture of two corpora: on two ranks, and then on three.

It needs `pip install torch transformers lightning`. By default it downloads distilgpt2, and learns from
Python's own help texts and code. Give it JSON Lines of your own, with a "text" in each line, as `--data`.
"""

import argparse
import functools
import inspect
import json
import tempfile
from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import lightning
import torch
import transformers

import raydata_stats as rs

LENGTH, BATCH = 128, 4
WEIGHTS = 0.7, 0.3  # shares of the tokens


class Tokenize:
    """A class, so that the tokenizer is loaded once, where the stage runs."""

    def __init__(self, model: str | None) -> None:
        self._tokenizer = (
            transformers.AutoTokenizer.from_pretrained(model) if model else transformers.ByT5Tokenizer()
        )

    def __call__(self, row: dict[str, Any]) -> list[int]:
        ids = self._tokenizer(row["text"], add_special_tokens=False, verbose=False)["input_ids"]
        return [*ids, self._tokenizer.eos_token_id]


def as_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    """The model tells segments apart by their positions. No token is predicted from the segment before it."""
    labels = batch["tokens"].copy()
    labels[batch["positions"] == 0] = -100
    return {"input_ids": batch["tokens"], "position_ids": batch["positions"], "labels": labels}


def make_loader(corpora: list[str], model: str | None, stats: rs.StatsAggregator) -> Any:
    options = rs.Options()
    options.placement, options.experimental_stats.aggregator = "local", stats
    documents = [
        rs.JsonLinesDataset(files, columns=["text"], shard="auto", shuffle=True, seed=0)
        .shuffle(1000)
        .repeat()
        .map(functools.partial(Tokenize, model))
        for files in corpora
    ]
    mixture = rs.Dataset.sample_from_datasets(documents, WEIGHTS, size_func=len)
    return mixture.pack(LENGTH).batch(BATCH).map(as_inputs).prefetch(2).with_options(options).to_torch()


class FineTuning(lightning.LightningModule):
    """Nothing here saves or loads the data's place: Lightning's checkpoint has that of every rank."""

    def __init__(self, corpora: list[str], name: str | None, checkpoint: Path) -> None:
        super().__init__()
        self.corpora, self.name, self.checkpoint = corpora, name, checkpoint
        if name:
            self.model = transformers.AutoModelForCausalLM.from_pretrained(name).train()
        else:
            config = transformers.GPT2Config(
                vocab_size=384, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
            )
            self.model = transformers.GPT2LMHeadModel(config)

    def train_dataloader(self) -> Any:
        self.stats = rs.StatsAggregator(in_process=True)
        return make_loader(self.corpora, self.name, self.stats)

    def configure_optimizers(self) -> Any:
        return torch.optim.AdamW(self.parameters(), 5e-5 if self.name else 5e-3)

    def on_train_start(self) -> None:
        self.losses: list[float] = []
        self.print(f"From step {self.global_step}, on {self.trainer.world_size} ranks")

    def training_step(self, batch: dict[str, Any]) -> Any:
        loss = self.model(**batch, use_cache=False).loss
        self.losses.append(loss.item())
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step == self.trainer.max_steps:
            self.trainer.save_checkpoint(self.checkpoint)
            self.print(f"Mean loss: {sum(self.losses) / len(self.losses):.2f}\n\n{self.stats.diagnose()}\n")


def write_corpus(path: Path, texts: Iterable[str]) -> str:
    paragraphs = (each for text in texts for each in text.split("\n\n") if len(each) > 80)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs), encoding="utf-8")
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs=2, help="two corpora, each a JSON Lines file, folder or glob")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tiny", action="store_true", help="an untrained model of bytes, with no download")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, to stop halfway")
    with tempfile.TemporaryDirectory() as folder:
        corpora = arguments.data or [
            write_corpus(Path(folder, "help.jsonl"), topics.values()),
            write_corpus(Path(folder, "code.jsonl"), map(inspect.getsource, (argparse, inspect, tempfile))),
        ]
        checkpoint = Path(folder, "last.ckpt")
        for ranks, steps in (2, arguments.steps // 2), (3, arguments.steps):
            trainer = lightning.Trainer(
                accelerator="gpu" if torch.cuda.device_count() >= 3 else "cpu",
                devices=ranks,
                strategy="ddp_spawn",
                max_steps=steps,
                default_root_dir=folder,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
            )
            model = FineTuning(corpora, None if arguments.tiny else arguments.model, checkpoint)
            trainer.fit(model, ckpt_path=checkpoint if checkpoint.exists() else None)


if __name__ == "__main__":
    main()
