"""Stores sentence-transformers' vectors in tests/models/expected/, so that the tests need no torch.

Run it with sentence-transformers installed: python tests/models/make_expected_encoders.py
"""

import json
import pathlib
import shutil
import string
import tempfile

import numpy as np
import sentence_transformers as st
import torch
import transformers

FOLDER = pathlib.Path(__file__).parent / "expected"
TEXTS = ["Where is my oboe?", "", "  Café 007, naïve 北京  ", "a long one " * 120, "[SEP] stays text [PAD]", "Hi"]
POOLINGS = ("mean", "cls", "max", "mean_sqrt_len_tokens")


def main():
    torch.manual_seed(0)
    letters = string.ascii_lowercase
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    vectors = {"minilm": st.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(TEXTS)}
    for family in ("bert", "roberta"):
        config = transformers.AutoConfig.for_model(
            family, vocab_size=len(words), max_position_embeddings=48, pad_token_id=0, **sizes
        )
        model = transformers.AutoModel.from_config(config)
        for weight in model.parameters():
            weight.data += 0.3 * torch.randn_like(weight)
        with tempfile.TemporaryDirectory() as plain:
            model.save_pretrained(plain)
            transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(plain)
            for pooling in POOLINGS:
                modules = [st.models.Transformer(plain, max_seq_length=40), st.models.Pooling(8, pooling)]
                encoder = st.SentenceTransformer(modules=modules)
                vectors[f"{family}_{pooling}"] = encoder.encode(TEXTS)
            shutil.rmtree(FOLDER / family, ignore_errors=True)
            encoder.save(str(FOLDER / family), create_model_card=False)
    np.savez(FOLDER / "encoders.npz", texts=json.dumps(TEXTS), **vectors)


if __name__ == "__main__":
    main()
