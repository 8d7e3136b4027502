"""Between text and tokens: the chat template, the one BOS, and the tokens that end a completion."""

import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from twogrpo.config.base import ModelOptions
from twogrpo.errors import UserError
from twogrpo.model.images import VISION_MODELS, ImageProcessor
from twogrpo.model.load import adapter_config, loading, vision_config
from twogrpo.model.packing import shared_lengths
from twogrpo.types import IMAGE_MARK, MAX_PIXELS, Messages, Problem

OUR_VARIABLES = {"messages", "add_generation_prompt", "continue_final_message", "tokenize"}


def _parts(text: str, with_images: bool) -> list[dict[str, str]]:
    if not with_images or IMAGE_MARK not in text:
        return [{"type": "text", "text": text}]
    pieces = filter(None, re.split(f"({IMAGE_MARK})", text))
    return [{"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece} for piece in pieces]


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        use_template: bool = True,
        images: ImageProcessor | None = None,
        variables: dict[str, Any] | None = None,
    ) -> None:
        self.tokenizer, self.images, self.variables = tokenizer, images, variables or {}
        if images and images.template:
            tokenizer.chat_template = images.template
        self.use_template = use_template and tokenizer.chat_template is not None
        settable = set(re.findall(r"\w+", str(tokenizer.chat_template))) - OUR_VARIABLES if self.use_template else set()
        if unused := self.variables.keys() - settable:
            raise UserError(f"--template-options sets {min(unused)}, and no chat template in use has such an option.")
        self.bos: list[int] = [
            token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id != self._encode("a")[0]
        ]
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.control_tokens = tuple(special - {IMAGE_MARK})

    @classmethod
    def load(cls, name: str, options: ModelOptions | None = None, max_pixels: int = MAX_PIXELS) -> "Chat":
        options, adapter = options or ModelOptions(), adapter_config(name)
        base = adapter.base_model_name_or_path if adapter else name
        with loading(name):
            has_own = Path(name, "tokenizer_config.json").exists()
            tokenizer = AutoTokenizer.from_pretrained(
                name if has_own else base, trust_remote_code=options.trust_remote_code
            )
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # as transformers makes it from no files
                raise ValueError("it has no tokenizer files.")
            config = vision_config(base, options.trust_remote_code)
            images = ImageProcessor(base, config, max_pixels) if config else None
        return cls(tokenizer, options.chat_template, images, options.template_options)

    @property
    def thinks(self) -> bool:
        """Whether replies may begin with a long thought."""
        has_thoughts = self.use_template and "</think>" in str(self.tokenizer.chat_template)
        return has_thoughts and self.variables.get("enable_thinking") is not False

    def save(self, folder: Path) -> None:
        if self.images:
            self.images.save(folder)
        self.tokenizer.save_pretrained(folder)

    def _encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # JSON can hold half an emoji, which tokenizers refuse
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)  # type: ignore[no-any-return]

    def render(self, messages: Messages, with_images: bool = False) -> str:
        """The text that the model continues."""
        first = messages[0]["content"]
        already_rendered = len(messages) == 1 and isinstance(first, str) and first.startswith(self.control_tokens)
        if already_rendered or not self.use_template:
            return "\n\n".join(message["content"] for message in messages)
        prefilled = messages[-1]["role"] == "assistant"
        return self._apply_template(
            messages, with_images, add_generation_prompt=not prefilled, continue_final_message=prefilled
        )

    def _apply_template(self, messages: Messages, with_images: bool = False, **options: bool) -> str:
        if self.images:  # such templates want each message as a list of parts
            messages = [{**message, "content": _parts(message["content"], with_images)} for message in messages]
        try:
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **self.variables, **options))
        except TemplateError as error:
            raise UserError(f"The model's chat template refuses a prompt: {error}") from error

    def encode(self, messages: Messages) -> list[int]:
        return self._with_bos(self._encode(self.render(messages)))

    def encode_pair(self, prompt: str | Messages, *sides: Any) -> tuple[list[int], list[list[int]]]:
        """The tokens that a prompt and its whole continuations share, and the rest of each. Text gets no template."""
        if isinstance(prompt, str) or not self.use_template:
            if not isinstance(prompt, str):
                prompt, sides = self.render(prompt), tuple("\n\n" + self.render(side) for side in sides)
            end = self.tokenizer.eos_token or ""
            texts = [prompt, *(prompt + side.removesuffix(end) + end for side in sides)]
        else:
            start = self._apply_template(prompt, add_generation_prompt=True)
            texts = [start, *(self._apply_template(prompt + side) for side in sides)]
        encoded = [self._with_bos(self._encode(text)) for text in texts]
        shared = min(shared_lengths(encoded)[1:])  # a token may span the prompt's end
        return encoded[0][:shared], [tokens[shared:] for tokens in encoded[1:]]

    def encode_answer(self, text: str) -> list[int]:
        """A completion as the model would write it, with the token that ends it."""
        ending = self._end_of_turn() or [self.tokenizer.eos_token_id]
        return self._encode(text) + [token for token in ending if token is not None]

    def _with_bos(self, tokens: list[int]) -> list[int]:
        return tokens if tokens[:1] == self.bos else self.bos + tokens

    def encode_problem(self, problem: Problem, messages: Messages) -> tuple[list[int], dict[str, Tensor]]:
        """Its tokens, with placeholders for any images, and the vision tower's inputs."""
        if not problem.images:
            return self.encode(messages), {}
        try:
            if self.images is None:
                raise UserError(f"it has images. Choose one of these models: {', '.join(VISION_MODELS.values())}.")
            text = self.render(messages, with_images=True)
            tokens, pixels = self.images(text, self._encode(text), problem.images)
        except UserError as error:
            raise type(error)(f"{problem.source}, row {problem.row}: {error}") from error
        return self._with_bos(tokens), pixels

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return self.tokenizer.decode(  # type: ignore[no-any-return]
            tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )

    def open_thought(self, prompt: list[int]) -> str:
        """The `<think>` that a template opened for the model, if it did. Rewards see it as part of the completion."""
        match = re.search(r"<think>\s*\Z", self.decode([t for t in prompt[-12:] if t >= 0], skip_special_tokens=False))
        return match[0] if match else ""

    def stop_tokens(self, *configs: AutoConfig | GenerationConfig) -> frozenset[int]:
        """Every end-of-sequence id that the tokenizer or the configs name, and the template's end of turn."""
        stops: set[int] = set()
        for source in (self.tokenizer, *configs):
            ids = getattr(source, "eos_token_id", None)
            stops.update([ids] if isinstance(ids, int) else ids or ())
        return frozenset(stops.union(self._end_of_turn()))

    def _end_of_turn(self) -> list[int]:
        if not self.use_template:
            return []
        turns = [{"role": "user", "content": "question"}, {"role": "assistant", "content": "reply"}]
        ending = self._apply_template(turns).rpartition("reply")[2].strip()
        return [token for token in self._encode(ending)[:1] if token in self.tokenizer.added_tokens_decoder]
