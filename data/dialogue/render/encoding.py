"""Rendered text -> token ids, with cuts where the tokenizer must not join what stands on either side."""

import re
import string
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from shardtune.configs.errors import UserError, first_line
from shardtune.data.dialogue.render.search import last_true
from shardtune.data.dialogue.render.tags import ANY_TAG
from shardtune.data.pictures.marks import MARK, id_of, numbers_in
from shardtune.data.pictures.processor import Processor
from shardtune.data.pictures.store import Pictures
from shardtune.data.sample import Ids
from shardtune.data.tokenizer import Tokenizer

Tokenize = Callable[[str], list[int]]

_GAP = re.compile(r" (?<=[!-~] )(?=[A-Za-z])")
_TRIAL = " ".join(f"{char} a{char} The" for char in string.printable[:94]) + " é  b\n c"
_MOST_WORDS, _LONGEST_WORD = 1 << 18, 64

CUT = "\ud800"
"""The text after this mark is encoded apart, as a model generates it. Text that was read holds no lone surrogate."""

NO_IDS: Ids = np.empty(0, np.int32)

_KEPT_CHARS = 1 << 21


class PromptEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        frame: str,
        source: str,
        in_data: Sequence[str] = (),
        processor: Processor | None = None,
    ) -> None:
        """`frame` is a rendered conversation, which shows the tokens that the template `source` puts around turns."""
        self.tokenizer, self.processor = tokenizer, processor
        self.pictures: Pictures | None = None
        """Those that the marks in texts stand for."""
        added = [token for token in tokenizer.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        markers = [
            token
            for token in added
            if token.content in frame or ((token.special or token.content in source) and token.content not in in_data)
            if not ANY_TAG.fullmatch(token.content)  # data holds these as text, and means the tokens
        ]
        of_pictures = [processor.placeholder, processor.token] if processor else []
        self.markers = re.compile(any_of([*(token.content for token in markers), *of_pictures]))

        # A tokenizer splits text at these tokens before all else, so splitting there first changes no id.
        seams = (
            token.content
            for token in markers
            if tokenizer.is_fast
            and token.content in frame
            and not (token.lstrip or token.normalized or token.single_word)
            and sum(token.content in other.content for other in added) == 1
        )
        self.seams = re.compile(any_of([CUT, *seams]))

        # SentencePiece puts a space before a text's first word, unless something stands before it.
        newline, after_newline, alone = map(self._tokenize, ["\n", "\nword", "word"])
        adds_space = after_newline[len(newline) :] != alone
        self.anchor, self.anchor_length = ("\n", len(newline)) if adds_space else ("", 0)

        self.words = _WordCache(self._tokenize) if _splits_at_gaps(tokenizer, self._tokenize) else None
        self.ids_of: dict[str, Ids] = {}
        self.kept_chars = 0
        self._expansion = lru_cache(maxsize=4096)(self._expand)

    def shield(self, text: str) -> str:
        """Users' text stays text: a marker in it, such as an end of turn, never becomes its token."""
        return broken(self.markers, text)

    def encode(self, text: str) -> Ids:
        return np.concatenate([NO_IDS, *self.encode_each(self.pieces(text))])

    def pieces(self, text: str) -> list[str]:
        cuts = [0, *(seam.start() for seam in self.seams.finditer(text)), len(text)]
        return [text[left:right] for left, right in pairwise(cuts) if left < right]

    def encode_each(self, pieces: Sequence[str]) -> list[Ids]:
        """A piece that was met lately, such as a turn that several prompts hold, is not tokenised again."""
        if self.kept_chars > _KEPT_CHARS:
            self.ids_of, self.kept_chars = {}, 0
        return [self.ids_of[piece] if piece in self.ids_of else self._learn(piece) for piece in pieces]

    def _learn(self, piece: str) -> Ids:
        text = piece.replace(CUT, self.anchor)
        ids = self._with_pictures(text, numbers) if (numbers := numbers_in(text)) else self._of_text(text)
        self.ids_of[piece] = ids = ids[self.anchor_length :] if piece.startswith(CUT) else ids
        self.kept_chars += len(piece)
        return ids

    def _of_text(self, text: str) -> Ids:
        return self.words.encode(text) if self.words else np.array(self._tokenize(text), np.int32)

    def _with_pictures(self, text: str, numbers: list[int]) -> Ids:
        """As the processor does it: each picture becomes text, and the whole is tokenised."""
        assert self.processor
        expansions = list(map(self._expansion, numbers))
        in_turn = iter(expansions)
        ids = self._of_text(MARK.sub(lambda _: next(in_turn), text)).copy()
        counts = [expansion.count(self.processor.token) for expansion in expansions]
        ids[ids == self.processor.token_id] = np.repeat(list(map(id_of, numbers)), counts)
        return ids

    def _expand(self, number: int) -> str:
        assert self.processor and self.pictures
        image = self.pictures.image(number)
        try:
            return self.processor.expansion(image)
        except (ValueError, RuntimeError, ArithmeticError) as error:
            raise UserError(
                f"The model's processor refuses {self.pictures.name(number)}: {first_line(error)}"
            ) from error

    def _tokenize(self, text: str) -> list[int]:
        if not self.tokenizer.is_fast:
            return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
        backend = self.tokenizer.backend_tokenizer  # the wrapper would also work out each token's place in the text
        backend.no_padding()
        backend.no_truncation()
        ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids


class RunningEncoder:
    """Encodes one text after another, each at the cost of what it does not have in common with the one before."""

    def __init__(self, encoder: PromptEncoder, longest_piece: int) -> None:
        self.encoder, self.longest_piece = encoder, longest_piece
        self.text, self.ids = "", NO_IDS
        self.char_starts, self.token_starts = [0], [0]
        """Where each piece starts, and last of all where they end."""

    def encode(self, text: str) -> Ids | None:
        """None for a text with a piece that is too long to tokenise."""

        def has_in_common(pieces: int) -> bool:
            end = self.char_starts[pieces]
            return text.startswith(self.text[:end]) and self.encoder.seams.match(text, end) is not None

        count = len(self.char_starts) - 1
        kept = last_true(has_in_common, count, guess=count - 1)
        pieces = self.encoder.pieces(text[self.char_starts[kept] :])
        if any(len(piece) > self.longest_piece for piece in pieces):
            return None
        encoded = self.encoder.encode_each(pieces)
        self.text, self.ids = text, np.concatenate([self.ids[: self.token_starts[kept]], *encoded])
        self.char_starts[kept:] = accumulate(map(len, pieces), initial=self.char_starts[kept])
        self.token_starts[kept:] = accumulate(map(len, encoded), initial=self.token_starts[kept])
        return self.ids


class _Words(dict[str, bytes]):
    def __init__(self, tokenize: Tokenize, space: str) -> None:
        self.tokenize, self.space = tokenize, space

    def __missing__(self, word: str) -> bytes:
        ids = array("i", self.tokenize(self.space + word)).tobytes()
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_WORD:
            self[word] = ids
        return ids


class _WordCache:
    """Tokenises each word once, as a tokenizer spends most of its time finding words that it has met before.

    It is for those that `_splits_at_gaps`, and so see no word's neighbours.
    """

    def __init__(self, tokenize: Tokenize) -> None:
        self.first, self.later = _Words(tokenize, ""), _Words(tokenize, " ")

    def encode(self, text: str) -> Ids:
        first, *later = _GAP.split(text)
        return np.frombuffer(self.first[first] + b"".join(map(self.later.__getitem__, later)), np.int32)


def _splits_at_gaps(tokenizer: Tokenizer, tokenize: Tokenize) -> bool:
    """Whether the tokenizer always cuts before a single space between a visible character and a letter."""
    splitter = tokenizer.backend_tokenizer.pre_tokenizer if tokenizer.is_fast else None
    if splitter is None or any(
        t.rstrip or _GAP.search(f"a{t.content}a") for t in tokenizer.added_tokens_decoder.values()
    ):
        return False
    starts = {start for _, (start, _) in splitter.pre_tokenize_str(_TRIAL)}
    is_cut = all(gap.start() in starts for gap in _GAP.finditer(_TRIAL))
    return is_cut and _WordCache(tokenize).encode(_TRIAL).tolist() == tokenize(_TRIAL)


def broken(markers: re.Pattern[str], text: str) -> str:
    """`text` with each of the markers cut in two, so that neither a template nor the tokenizer sees it."""
    return markers.sub(lambda marker: marker[0][0] + CUT + marker[0][1:], text)


def any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
