"""A transformers model and its tokenizer, driven as a flat stream of tokens."""

from twogrpo.model.attention import Layout
from twogrpo.model.chat import Chat
from twogrpo.model.load import Lora, adapter_config, empty_model, load_policy
from twogrpo.model.packing import Pack, split_into_packs
from twogrpo.model.policy import Policy
from twogrpo.model.stops import StopStrings
from twogrpo.model.vision import encode_images, image_token

__all__ = [
    "Chat",
    "Layout",
    "Lora",
    "Pack",
    "Policy",
    "StopStrings",
    "adapter_config",
    "empty_model",
    "encode_images",
    "image_token",
    "load_policy",
    "split_into_packs",
]
