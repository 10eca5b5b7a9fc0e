"""Finding the ids of the pieces' tokens in vocabularies that no rank holds.

This is a partitioned join. Each piece's distinct tokens are dealt to the parts of the vocabulary
that they fall into. Each part is then loaded by one rank, once, which answers for all pieces.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prectr.pipeline.data import scratch
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.vocabulary_file import StoredVocabulary
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.distributed.group import RankGroup
from prectr.pipeline.io import storage
from prectr.pipeline.io.threads import in_threads

PART_BLOCKS = 4
"""A rank holds this many blocks of a vocabulary at a time."""
_PIECES_PER_FILE = 256
_TOKENS, _IDS = pa.schema({"token": pa.large_string()}), pa.schema({"id": pa.int32()})


class _Part(NamedTuple):
    field: int
    first_block: int


class Lookups:
    """Give each piece an encoder that knows the ids of the piece's own tokens."""

    def __init__(self, encoder: Encoder, folder: str, pieces: Sequence[Piece]) -> None:
        self._encoder, self._folder, self._pieces = encoder, folder, pieces
        self._numbers = {piece.path: number for number, piece in enumerate(pieces)}
        self._stored = {
            field: vocabulary
            for field, vocabulary in enumerate(encoder.vocabularies)
            if isinstance(vocabulary, StoredVocabulary) and vocabulary.known
        }
        self._parts = [
            _Part(field, block)
            for field, vocabulary in self._stored.items()
            for block in range(0, len(vocabulary.values), PART_BLOCKS)
        ]

    def run(self, group: RankGroup, threads: int) -> None:
        """Look up every piece's tokens. Every rank must call this."""
        if self._parts:
            group.map_sharded(self._ask, self._pieces, threads)
            group.map_sharded(lambda part: self._answer(part, threads), range(len(self._parts)))

    def encoder_of(self, piece: Piece) -> Encoder:
        if not self._parts:
            return self._encoder
        run, place = divmod(self._numbers[piece.path], _PIECES_PER_FILE)
        asked = list(scratch.read(_questions(piece)))
        storage.remove(_questions(piece))
        vocabularies = list(self._encoder.vocabularies)
        for field, vocabulary in self._stored.items():
            parts = [number for number, part in enumerate(self._parts) if part.field == field]
            ids = [scratch.read_one(self._answers(part, run), place)["id"] for part in parts]
            tokens = pa.concat_arrays([asked[part]["token"] for part in parts])
            vocabularies[field] = vocabulary.with_excerpt(tokens, np.concatenate(ids))
        return self._encoder.with_vocabularies(vocabularies)

    def _ask(self, piece: Piece) -> None:
        """Write a batch for each part: the piece's distinct tokens that fall into it, in order."""
        field, columns = 0, self._encoder.columns
        with scratch.writer(_questions(piece), _TOKENS) as file:
            for column, cells in zip(columns, piece.cells(columns), strict=True):
                fields = range(field, field := field + len(column.field_names))
                if self._stored.keys().isdisjoint(fields):
                    continue
                found = piece.tokens(column, cells).fields
                for number, tokens in zip(fields, found, strict=True):
                    for batch in self._dealt(number, tokens) if number in self._stored else ():
                        file.write_batch(pa.record_batch([batch], schema=_TOKENS))

    def _dealt(self, field: int, tokens: pa.Array) -> list[pa.Array]:
        vocabulary = self._stored[field]
        tokens = tokens.cast(pa.large_string())
        # No vocabulary holds a null or an empty token, and nor may an excerpt.
        tokens = tokens.filter(pc.not_equal(tokens, "")).unique().sort()
        firsts = range(0, len(vocabulary.values) + PART_BLOCKS, PART_BLOCKS)
        bounds = vocabulary.block_of(tokens).searchsorted(firsts).tolist()
        return [tokens[start:stop] for start, stop in pairwise(bounds)]

    def _answer(self, number: int, threads: int) -> None:
        """Write a batch for each piece: the ids of the tokens that it asked this part for."""
        field, first = self._parts[number]
        vocabulary = self._stored[field]
        part = vocabulary.part(slice(first, first + PART_BLOCKS))

        def answer(piece: Piece) -> pa.RecordBatch:
            tokens = scratch.read_one(_questions(piece), number)["token"]
            return pa.record_batch([vocabulary.ids_in(part, first, tokens)], schema=_IDS)

        for run, start in enumerate(range(0, len(self._pieces), _PIECES_PER_FILE)):
            pieces = self._pieces[start : start + _PIECES_PER_FILE]
            with scratch.writer(self._answers(number, run), _IDS) as file:
                for batch in in_threads(answer, pieces, threads):
                    file.write_batch(batch)

    def _answers(self, part: int, run: int) -> str:
        return storage.join(self._folder, f"ids-{part}-{run}")


def _questions(piece: Piece) -> str:
    return f"{piece.path}-tokens"
