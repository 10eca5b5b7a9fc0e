"""Finding the ids of the pieces' tokens in vocabularies that no rank holds.

This is a partitioned join. Each piece's distinct tokens are dealt to the parts of the vocabulary
that they fall into. Each part is then loaded by one rank, once, which answers for all pieces.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prectr.pipeline.data import scratch
from prectr.pipeline.data.encoding.encoder import Encoder
from prectr.pipeline.data.encoding.vocabulary_file import StoredVocabulary
from prectr.pipeline.data.prepare.exchange import Addressed, Dealt, deal
from prectr.pipeline.data.prepare.passes import Passes
from prectr.pipeline.data.prepare.pieces import Piece
from prectr.pipeline.io.threads import in_threads

PART_BLOCKS = 4
"""A rank holds this many blocks of a vocabulary at a time."""
_ANSWERED_AT_ONCE = 1 << 18
_ANSWERS = pa.schema({"field": pa.int16(), "token": pa.large_string(), "id": pa.int32()})


class _Part(NamedTuple):
    field: int
    first_block: int


class Lookups:
    """Give each piece an encoder that knows the ids of the piece's own tokens."""

    def __init__(self, encoder: Encoder, passes: Passes, pieces: Sequence[Piece]) -> None:
        self._encoder, self._passes, self._pieces = encoder, passes, pieces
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

    def run(self, threads: int) -> Dealt:
        """Deal each piece the ids of its tokens. Every rank must call this."""
        if not self._parts:
            return Dealt(1, {})
        return self._passes.once("lookups", Dealt, lambda: self._join(threads))

    def encoder_of(self, number: int, answers: Dealt) -> Encoder:
        """Return the encoder of one piece, from what `run` returned."""
        if not self._parts:
            return self._encoder
        rows = pa.Table.from_batches(answers.read(number), _ANSWERS)
        fields, vocabularies = rows["field"].to_numpy(), list(self._encoder.vocabularies)
        for field, vocabulary in self._stored.items():
            own = rows[slice(*fields.searchsorted([field, field + 1]).tolist())]
            tokens, ids = own["token"].combine_chunks(), own["id"].to_numpy()
            vocabularies[field] = vocabulary.with_excerpt(tokens, ids)
        return self._encoder.with_vocabularies(vocabularies)

    def _join(self, threads: int) -> Dealt:
        group, path = self._passes.group, self._passes.path
        pieces, parts = range(len(self._pieces)), range(len(self._parts))
        questions = chain.from_iterable(in_threads(self._ask, group.local_share(pieces), threads))
        asked = deal(path("tokens"), questions, len(parts), group)
        # The parts answer in their order, which is that of the fields and then of the tokens.
        answers = (self._answer(part, asked, threads) for part in group.local_share(parts))
        answered = deal(path("ids"), chain.from_iterable(answers), len(pieces), group)
        self._passes.discard("tokens")
        return answered

    def _ask(self, number: int) -> list[Addressed]:
        """Address a piece's distinct tokens, in order, to the parts that they fall into."""
        piece, field, columns, asked = self._pieces[number], 0, self._encoder.columns, []
        for column, cells in zip(columns, piece.cells(columns), strict=True):
            fields = range(field, field := field + len(column.field_names))
            if not self._stored.keys().isdisjoint(fields):
                found = zip(fields, piece.tokens(column, cells).fields, strict=True)
                asked += [
                    self._addressed(number, *pair) for pair in found if pair[0] in self._stored
                ]
        return asked

    def _addressed(self, piece: int, field: int, tokens: pa.Array) -> Addressed:
        tokens = tokens.cast(pa.large_string())
        # No vocabulary holds a null or an empty token, and nor may an excerpt.
        tokens = tokens.filter(pc.not_equal(tokens, "")).unique().sort()
        rows = pa.record_batch({"token": tokens, "piece": np.full(len(tokens), piece, np.int32)})
        parts = self._stored[field].block_of(tokens) // PART_BLOCKS
        return rows, parts + self._parts.index(_Part(field, 0))

    def _answer(self, number: int, asked: Dealt, threads: int) -> Iterator[Addressed]:
        """Address the ids of the tokens that fall into one part to the pieces that asked."""
        field, first = self._parts[number]
        vocabulary = self._stored[field]
        part = vocabulary.part(slice(first, first + PART_BLOCKS))

        def answer(rows: pa.Table) -> Addressed:
            tokens = rows["token"].combine_chunks()
            columns = [np.full(len(rows), field), tokens, vocabulary.ids_in(part, first, tokens)]
            return pa.record_batch(columns, schema=_ANSWERS), rows["piece"].to_numpy()

        return in_threads(answer, scratch.gathered(asked.read(number), _ANSWERED_AT_ONCE), threads)
