"""Rendered text -> token ids, with cuts where the tokenizer must not join what stands on either side."""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, groupby, pairwise

from shardtune.data.tokenizer import Tokenizer

CUT = "\ud800"
"""The text after this mark is encoded apart, as a model generates it. Text that was read holds no lone surrogate."""

_INSIDE_A_TURN = re.compile(r"</?(think|tool_call|tool_response)>")  # data holds them as text, and means the tokens
_KEPT_CHARS = 1 << 21
_CHARS_AT_ONCE = 1 << 19  # a tokenizer needs about a hundred bytes for each
_CHANGING_PIECES = 4  # the last message and the generation prompt


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, frame: str, in_data: Sequence[str] = ()) -> None:
        """`frame` is a rendered conversation, which shows the tokens that the template puts around turns."""
        self.tokenizer = tokenizer
        added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        markers = [t for t in added if t.content in frame or (t.special and t.content not in in_data)]
        markers = [token for token in markers if not _INSIDE_A_TURN.fullmatch(token.content)]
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
        self.seams = re.compile(_any_of([CUT, *seams]))

        # SentencePiece puts a space before a text's first word, unless something stands before it.
        newline, after_newline, alone = self._tokenize(["\n", "\nword", "word"])
        adds_space = after_newline[len(newline) :] != alone
        self.anchor, self.anchor_length = ("\n", len(newline)) if adds_space else ("", 0)

        self.ids_of: dict[str, list[int]] = {}
        self.kept_chars = 0

    def shield(self, text: str) -> str:
        """Users' text stays text: a marker in it, such as <|im_end|>, is cut in two and so never becomes its token."""
        return self.markers.sub(lambda marker: marker[0][0] + CUT + marker[0][1:], text)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """A turn that several texts hold is tokenised once, and a text that continues the one before it costs only
        what it adds."""
        plans, head = [], ""
        for text in texts:
            continues = bool(head) and text.startswith(head) and self.seams.match(text, len(head)) is not None
            pieces = self._pieces(text, len(head) if continues else 0)
            head = text[: len(text) - sum(map(len, pieces[-_CHANGING_PIECES:]))]
            plans.append((continues, pieces))
        self._learn(piece for _, pieces in plans for piece in pieces)

        encoded, head_ids = [], list[int]()
        for continues, pieces in plans:
            head_ids = (head_ids if continues else []) + self._joined(pieces[:-_CHANGING_PIECES])
            encoded.append(head_ids + self._joined(pieces[-_CHANGING_PIECES:]))
        return encoded

    def _pieces(self, text: str, start: int) -> list[str]:
        cuts = [start, *(seam.start() for seam in self.seams.finditer(text, start)), len(text)]
        return [text[left:right] for left, right in pairwise(cuts) if left < right]

    def _joined(self, pieces: list[str]) -> list[int]:
        return list(chain.from_iterable(map(self.ids_of.__getitem__, pieces)))

    def _learn(self, pieces: Iterable[str]) -> None:
        if self.kept_chars > _KEPT_CHARS:
            self.ids_of, self.kept_chars = {}, 0
        new = [piece for piece in dict.fromkeys(pieces) if piece not in self.ids_of]
        ends = accumulate(map(len, new))
        for _, group in groupby(new, key=lambda _: next(ends) // _CHARS_AT_ONCE):
            batch = list(group)
            tokenized = self._tokenize([piece.replace(CUT, self.anchor) for piece in batch])
            for piece, ids in zip(batch, tokenized, strict=True):
                self.ids_of[piece] = ids[self.anchor_length :] if piece.startswith(CUT) else ids
        self.kept_chars += sum(map(len, new))

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if self.tokenizer.is_fast:  # the wrapper would also work out each token's place in the text
            backend = self.tokenizer.backend_tokenizer
            backend.no_padding()
            backend.no_truncation()
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
