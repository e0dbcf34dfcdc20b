"""Fine-tunes a small language model on JSON Lines: packed, stopped halfway, resumed and diagnosed.

It needs `pip install torch transformers`. By default it downloads distilgpt2, and learns from Python's own
help texts. Give it files of your own, with a "text" in each line, as `--data`.
"""

import argparse
import functools
import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import raydata_stats as rs

LENGTH, BATCH = 128, 4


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


def make_loader(data: str, model: str | None, stats: rs.StatsAggregator) -> Any:
    options = rs.Options()
    options.placement, options.experimental_stats.aggregator = "fused", stats
    return (
        rs.JsonLinesDataset(data, columns=["text"], shard="auto")
        .shuffle(1000, seed=0)
        .repeat()
        .map(functools.partial(Tokenize, model))
        .pack(LENGTH)
        .batch(BATCH)
        .map(as_inputs)
        .prefetch(2)
        .with_options(options)
        .to_torch("cuda" if torch.cuda.is_available() else "cpu")
    )


def train(
    data: str, name: str | None, stats: rs.StatsAggregator, until: int, checkpoint: Path
) -> list[float]:
    """Builds everything anew, as a restarted job would, and goes on from the checkpoint if there is one."""
    if name:
        model = transformers.AutoModelForCausalLM.from_pretrained(name)
    else:
        config = transformers.GPT2Config(
            vocab_size=384, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=1
        )
        model = transformers.GPT2LMHeadModel(config)
    model.train().to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5 if name else 5e-3)
    parts, losses = {"model": model, "optimizer": optimizer, "loader": make_loader(data, name, stats)}, []
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for key, part in parts.items():
            part.load_state_dict(saved[key])
        losses = saved["losses"]
        print(f"Resumed at step {len(losses)}")
    for batch in parts["loader"]:
        loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if len(losses) == until:
            break
    torch.save({key: part.state_dict() for key, part in parts.items()} | {"losses": losses}, checkpoint)
    return losses


def write_help_texts(path: Path) -> str:
    paragraphs = (each for topic in topics.values() for each in topic.split("\n\n") if len(each) > 80)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in paragraphs), encoding="utf-8")
    return str(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a JSON Lines file, folder or glob")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tiny", action="store_true", help="an untrained model of bytes, with no download")
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2, to stop halfway")
    stats = rs.StatsAggregator(in_process=True)
    with tempfile.TemporaryDirectory() as folder:
        data = arguments.data or write_help_texts(Path(folder, "help.jsonl"))
        for until in (arguments.steps // 2, arguments.steps):
            losses = train(
                data, None if arguments.tiny else arguments.model, stats, until, Path(folder, "checkpoint.pt")
            )
    quarter = max(len(losses) // 4, 1)
    first, last = sum(losses[:quarter]) / quarter, sum(losses[-quarter:]) / quarter
    print(f"Loss: {first:.2f} at first, {last:.2f} at the end")
    print(f"Padding: {stats.snapshot().histograms['Pack::padding_share'].mean:.0%} of each row\n")
    print(stats.diagnose())


if __name__ == "__main__":
    main()
