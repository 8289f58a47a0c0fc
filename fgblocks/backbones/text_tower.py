"""The text tower of CLIP or SigLIP, which turns a text into a vector to compare photos to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..spec.parser import Term
from .hub import fetch, read_json
from .loading import BackboneLoader

SIGLIP = "transformers:google/siglip-base-patch16-224"
TEMPLATES = ("{}", "a photo of a {}")
BATCH_SIZE = 64


class TextVectors(NamedTuple):
    shared: Tensor  # (texts, E) of unit length, in the space that both towers project to
    projection: Tensor  # (E, D), which takes the backbone's `pooled` there

    def weights(self, pooled: Tensor) -> Tensor:
        """Return the (texts, D) that give 100 times the cosine, for unit vectors like these."""
        usual_length = (pooled @ self.projection.T).norm(dim=1).mean() if len(pooled) else 1
        return 100 * self.shared @ self.projection / usual_length


def has_text_tower(backbone: Term) -> bool:
    if not backbone.name.startswith("transformers:"):
        return False
    return read_json(fetch(_place(backbone), "config.json"))["model_type"] in ("clip", "siglip")


@torch.no_grad()
def embed_texts(backbone: Term, texts: Sequence[str]) -> TextVectors:
    """Return each text's mean vector over the templates. One that is too long is cut short."""
    from .from_transformers import quiet, transformers

    place = _place(backbone)
    name, _, revision = place.partition("@") if isinstance(place, str) else (place, "", "")
    source: dict[str, Any] = {"revision": revision or None, "trust_remote_code": False}
    with quiet(), torch.random.fork_rng(devices=[]):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **source)
        model = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, attn_implementation="sdpa", **source
        )
    # SigLIP reads its vector off the last position, so it needs the padding that it was trained on.
    tokens = tokenizer(
        [template.format(text) for text in texts for template in TEMPLATES],
        padding="max_length",
        truncation=True,
        max_length=model.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )
    batches = tokens["input_ids"].split(BATCH_SIZE)
    vectors = torch.cat([model.get_text_features(ids).pooler_output for ids in batches])
    shared = normalize(normalize(vectors).unflatten(0, (len(texts), -1)).mean(1))
    layer = getattr(model, "visual_projection", None)  # SigLIP's `pooled` needs none.
    return TextVectors(shared, layer.weight.detach() if layer else torch.eye(shared.shape[1]))


def _place(backbone: Term) -> Any:
    source: Any = BackboneLoader(pretrained=True).find(backbone)
    return source.place
