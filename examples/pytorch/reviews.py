"""Made-up reviews and a tokenizer for them, so that the examples on text download nothing."""

import numpy as np
import tokenizers
import transformers

FILLER = [f"word{number}" for number in range(20)]
VERDICTS = ["bad", "good"]


def make_reviews(count):
    """Each has from 10 to 120 words that count upwards, and begins with its verdict."""
    rng = np.random.default_rng(0)
    for label, start, length in rng.integers([0, 0, 10], [2, len(FILLER), 120], (count, 3)).tolist():
        words = [FILLER[place % len(FILLER)] for place in range(start, start + length)]
        yield {"text": " ".join([VERDICTS[label], *words]), "label": label}


def make_tokenizer():
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", *VERDICTS, *FILLER])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", unk_token="[UNK]")
