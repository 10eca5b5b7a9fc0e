"""The encoder that an export holds: it gives the run's ids, and names no value."""

import secrets

import numpy as np
import pyarrow as pa

from prectr.modules.fields.counts import RARE_BELOW, Block, Counts
from prectr.modules.schema import FIRST_VALUE
from prectr.pipeline.data.encoding.columns import UNREADABLE, Column
from prectr.pipeline.data.encoding.derived import HistoryColumn, TimesColumn
from prectr.pipeline.data.encoding.digests import DigestVocabulary, digest_of, digests_of
from prectr.pipeline.data.encoding.encoder import Encoder, owners
from prectr.pipeline.data.encoding.profile import Profile
from prectr.pipeline.data.encoding.sequences import SequenceColumn
from prectr.pipeline.data.encoding.vocabulary import Vocabulary

_LISTS = (SequenceColumn, HistoryColumn)


def for_sharing(encoder: Encoder) -> Encoder:
    """Replace the values by digests under a new salt, and forget how often rare ones occur."""
    salt = secrets.token_hex(16)
    vocabularies = [
        _shared(vocabulary, column.item if isinstance(column, _LISTS) else column, salt)
        for column, vocabulary in zip(owners(encoder.columns), encoder.vocabularies, strict=True)
    ]
    columns = [_without_words(column, salt) for column in encoder.columns]
    shared = Encoder(columns, vocabularies, encoder.layouts, encoder.rows)
    shared.profile = encoder.profile or Profile.of_training(encoder.schema)
    return shared


def _without_words(column: Column, salt: str) -> Column:
    if isinstance(column, (*_LISTS, TimesColumn)):
        return column.model_copy(update={"item": _without_words(column.item, salt)})
    if not column.words:
        return column
    words = tuple(digest_of(word, salt).hex() for word in column.words)
    return column.model_copy(update={"words": words, "salt": salt})


def _shared(vocabulary: Vocabulary, column: Column, salt: str) -> Vocabulary:
    if column.is_parsed or column.role == "vector":  # Their tokens name buckets, but for words.
        words = {UNREADABLE + w: f"{UNREADABLE}{n:03}" for n, w in enumerate(column.words)}
        tokens = [words.get(token, token) for token in vocabulary.values.to_pylist()]
        # The check for skew needs the buckets' shares, also of a small training set.
        counts = _rounded(vocabulary.counts, rare=RARE_BELOW // 2)
        return Vocabulary(pa.array(tokens, pa.large_string()), counts)
    counts = _rounded(vocabulary.counts, rare=0)
    if not vocabulary.known:
        return Vocabulary(vocabulary.values, counts)
    digests = (digests_of(values, salt) for values, _ in vocabulary.blocks())
    return DigestVocabulary.of(digests, counts, salt, vocabulary.padded_widths())


def _rounded(exact: Counts, rare: int) -> Block:
    """Round the frequent values' counts too, whose sum would tell that of a lone rare value."""
    counts: Block = np.array(exact[:])
    of_values = counts[FIRST_VALUE:]
    of_values[:] = np.where(
        of_values < RARE_BELOW, rare * (of_values > 0), (of_values + 5) // 10 * 10
    )
    return counts
