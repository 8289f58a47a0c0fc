"""Tiny models of images and text, in the layout of transformers."""

import string

import pytest
import torch
from PIL import Image

from tests.photos import COLOURS

transformers = pytest.importorskip("transformers")

LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
LAYERS |= {"num_attention_heads": 2}


def save_tower(folder, family="CLIP", photos=None):
    """Save a random model, or one that has learned the colours of `photos`. Returns its spec."""
    letters = [*string.ascii_lowercase, *string.digits, "_"]
    words = [*letters, *(f"{c}</w>" for c in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={w: n for n, w in enumerate(words)}, merges=[])
    ends = {"bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    text = LAYERS | ends | {"vocab_size": len(words), "max_position_embeddings": 24}
    config = getattr(transformers, f"{family}Config")(
        text_config=text,
        vision_config=LAYERS | {"image_size": 32, "patch_size": 8},
        **({"projection_dim": 12} if family == "CLIP" else {}),
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}Model")(config)
    sizes = {"size": {"height": 32, "width": 32}, "do_center_crop": False}
    images = getattr(transformers, f"{family}ImageProcessor")(**sizes)
    if photos:
        files = sorted(photos.glob("train/*/*.jpg"))
        pixels = images([Image.open(file) for file in files], return_tensors="pt")["pixel_values"]
        labels = torch.tensor([list(COLOURS).index(file.parent.name) for file in files])
        texts = [*COLOURS, *(f"a photo of a {name}" for name in COLOURS)]
        ids = tokenizer(texts, padding="max_length", max_length=24, return_tensors="pt").input_ids
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        for _ in range(30):
            optimizer.zero_grad()
            logits = model(ids, pixels).logits_per_image.reshape(-1, len(COLOURS))
            torch.nn.functional.cross_entropy(logits, labels.repeat_interleave(2)).backward()
            optimizer.step()
    for part in (model, tokenizer, images):
        part.save_pretrained(folder)
    return f'"transformers:{folder}"'


@torch.no_grad()
def zero_shot(folder, files, names):
    """The cosines of photos and names, by the library's own model and processors."""
    model = transformers.AutoModel.from_pretrained(folder).double()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.AutoImageProcessor.from_pretrained(folder)
    pixels = images([Image.open(file) for file in files], return_tensors="pt")["pixel_values"]
    vectors = []
    for name in names:
        tokens = tokenizer([name, f"a photo of a {name}"], padding="max_length", max_length=24)
        found = model(torch.tensor(tokens.input_ids), pixels.double())
        vectors.append(found.text_embeds.mean(0) / found.text_embeds.mean(0).norm())
    return found.image_embeds @ torch.stack(vectors).T, torch.stack(vectors)
