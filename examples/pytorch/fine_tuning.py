"""A text classifier from a `datasets` table, with a data collator, under transformers' Trainer.

Give it a folder for its checkpoints. If it is killed, the same command goes on from the last, to the same weights.
"""

import sys
import tempfile
from pathlib import Path

import datasets
import torch
import transformers
from reviews import make_reviews, make_tokenizer
from transformers.trainer_utils import get_last_checkpoint

import shmfeed

BATCH_SIZE = 32


def make_data(folder, count):
    table = datasets.Dataset.from_list(list(make_reviews(count)))
    table.map(make_tokenizer(), input_columns="text", remove_columns="text", batched=True).save_to_disk(folder)


def make_loader(folder, **options):
    collator = transformers.DataCollatorWithPadding(make_tokenizer())
    table = datasets.load_from_disk(folder)
    return torch.utils.data.DataLoader(table, BATCH_SIZE, shuffle=True, collate_fn=collator, **options)


def train(feed, checkpoints):
    class FeedTrainer(transformers.Trainer):
        def get_train_dataloader(self):
            return feed

    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=len(make_tokenizer()), **sizes)
    )
    arguments = transformers.TrainingArguments(
        checkpoints,
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=3,
        learning_rate=0.005,
        save_steps=5,
        logging_steps=12,
        disable_tqdm=True,
    )
    trainer = FeedTrainer(model, arguments)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(checkpoints))
    return trainer


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        make_data(Path(folder, "table"), 380)
        checkpoints = Path(sys.argv[1] if sys.argv[1:] else folder)
        checkpoints.mkdir(exist_ok=True)
        with shmfeed.start(shmfeed.from_dataloader(make_loader(Path(folder, "table")))) as feed:
            trainer = train(feed, checkpoints)
