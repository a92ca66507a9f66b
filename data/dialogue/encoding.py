"""Rendered text -> token ids, with cuts where the tokenizer must not join what stands on either side."""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CUT = "\ud800"
"""The text after this mark is encoded apart, as a model generates it. Text that was read holds no lone surrogate."""


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", frame: str) -> None:
        """`frame` is a rendered conversation, which shows the tokens that the template puts around turns."""
        self.tokenizer = tokenizer
        added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        markers = [t for t in added if t.special or (t.content in frame and "think" not in t.content)]
        self.markers = re.compile(_any_of(token.content for token in markers))

        # A tokenizer splits text at these tokens before all else, so splitting there first changes no id.
        seams = (
            token.content
            for token in markers
            if tokenizer.is_fast
            and token.content in frame
            and not (token.lstrip or token.normalized or token.single_word)
            and sum(token.content in other.content for other in added) == 1
        )
        self.seams = re.compile(f"(?={_any_of(seams)})")

        # SentencePiece puts a space before a text's first word, unless something stands before it.
        newline, after_newline, alone = self._tokenize(["\n", "\nword", "word"])
        adds_space = after_newline[len(newline) :] != alone
        self.anchor, self.anchor_length = ("\n", len(newline)) if adds_space else ("", 0)

    def shield(self, text: str) -> str:
        """Users' text stays text: a marker in it, such as <|im_end|>, is cut in two and so never becomes its token."""
        return self.markers.sub(lambda marker: marker[0][0] + CUT + marker[0][1:], text)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """A turn that several of the texts hold is tokenised once."""
        pieces = [self._pieces(text) for text in texts]
        distinct = list(dict.fromkeys(chain.from_iterable(pieces)))
        tokenized = self._tokenize([piece.replace(CUT, self.anchor) for piece in distinct])
        ids_of = {
            piece: ids[self.anchor_length :] if piece.startswith(CUT) else ids
            for piece, ids in zip(distinct, tokenized, strict=True)
        }
        return [list(chain.from_iterable(map(ids_of.__getitem__, each))) for each in pieces]

    def _pieces(self, text: str) -> list[str]:
        return [piece for part in re.split(f"(?={CUT})", text) for piece in self.seams.split(part) if piece]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
