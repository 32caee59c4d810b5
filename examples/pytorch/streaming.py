"""A language model from a streaming `datasets` object: shards of JSON Lines, shuffled and tokenised as they are read.

Only the line with `shmfeed` differs from a script for a DataLoader, which would also have to call `set_epoch`.
"""

import json
import tempfile
from pathlib import Path

import datasets
import torch
import transformers
from reviews import make_reviews, make_tokenizer

import shmfeed

SHARDS = 8


def make_data(folder, count):
    lines = [json.dumps({"text": review["text"]}) for review in make_reviews(count)]
    for shard in range(SHARDS):
        (folder / f"{shard}.jsonl").write_text("\n".join(lines[shard::SHARDS]))


def make_loader(folder, **options):
    tokenizer, paths = make_tokenizer(), sorted(map(str, Path(folder).glob("*.jsonl")))
    stream = datasets.IterableDataset.from_json(paths)
    stream = stream.shuffle(seed=0, buffer_size=100).map(tokenizer, input_columns="text", remove_columns="text")
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return torch.utils.data.DataLoader(stream, 32, collate_fn=collator, **options)


def train(batches, epochs):
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": None, "eos_token_id": None}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(make_tokenizer()), **sizes))
    optimizer, history = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(epochs):
        tokens = 0
        for batch in batches:
            loss = model(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            tokens += batch.attention_mask.sum().item()
        history.append({"loss": loss.item(), "tokens": tokens})
        print(history[-1])
    return history


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        make_data(Path(folder), 380)
        with shmfeed.start(shmfeed.from_dataloader(make_loader(folder, num_workers=2))) as feed:
            history = train(feed, epochs=3)
