"""Prompts made the plain way: each one rendered and tokenized whole."""

from pathlib import Path

from sayso.core.decision import Request, as_text
from sayso.operation.settings import ModelSettings
from sayso.runtime.formats import open_checkpoint
from sayso.runtime.formats.families import instruct


class WholePrompts:
    """For a chat model. The text is Sayso's own, so both read the same tokens."""

    def __init__(self, model: Path, **settings: str) -> None:
        from transformers import AutoTokenizer

        self.checkpoint = open_checkpoint(ModelSettings(model=str(model), **settings))
        self._tokenizer = AutoTokenizer.from_pretrained(model)

    def prompts(self, request: Request) -> list[tuple[list[int], tuple[int, ...]]]:
        """Each question's tokens and labels."""
        prompts = []
        for wording in map(self.checkpoint.family.word, request.questions):
            user = self.checkpoint.family.tokenizer.message(as_text(request.state), wording.text)
            messages = [{"role": "system", "content": instruct.SYSTEM}, {"role": "user", "content": user}]
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
            prompts.append((self._tokenizer.encode(text, add_special_tokens=False), wording.labels))
        return prompts
