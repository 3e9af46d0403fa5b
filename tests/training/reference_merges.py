"""BPE training, slow and obvious: count every pair, merge the best, and start over."""

from collections import Counter
from itertools import pairwise

from tokenmill.learning.merges.training import Learned


def reference_merges(
    words, *, tokens, vocab_size, merges=(), prefix="", suffix="", min_frequency=0, max_token_length=None, forbidden=()
):
    """`words` maps spelled words to counts."""
    learned = Learned(list(tokens), [], [], [])
    tokens = learned.tokens
    lengths = [len(token.removeprefix(prefix).removesuffix(suffix) or token) for token in tokens]

    def join(left, right):
        return tokens[left] + tokens[right].removeprefix(prefix)

    def is_allowed(left, right):
        fits = max_token_length is None or lengths[left] + lengths[right] <= max_token_length
        return fits and join(left, right) not in forbidden

    given = {pair: (rank, tokens.index(join(*pair))) for rank, pair in enumerate(merges)}
    text = [(encode(first_ids(word, tokens, prefix, suffix), given), count) for word, count in words.items()]
    while len(tokens) < vocab_size:
        counts = Counter()
        for ids, count in text:
            for pair in pairwise(ids):
                counts[pair] += count
        ranked = [(-count, pair) for pair, count in counts.items() if None not in pair and is_allowed(*pair)]
        if not ranked or -min(ranked)[0] < max(min_frequency, 1):
            break
        pair = min(ranked)[1]
        if join(*pair) not in tokens:
            tokens.append(join(*pair))
            lengths.append(lengths[pair[0]] + lengths[pair[1]])
        if pair not in given and pair not in learned.merges:
            learned.merges.append(pair)
            learned.counts.append(counts[pair])
            learned.sizes.append(len(tokens))
        text = [(replace(ids, pair, tokens.index(join(*pair))), count) for ids, count in text]
    return learned


def forms_of(word, prefix, suffix):
    return [prefix * (at > 0) + character + suffix * (at == len(word) - 1) for at, character in enumerate(word)]


def first_ids(word, tokens, prefix, suffix):
    return [tokens.index(form) if form in tokens else None for form in forms_of(word, prefix, suffix)]


def encode(ids, given):
    while options := [(given[pair], at) for at, pair in enumerate(pairwise(ids)) if pair in given]:
        (_, merged), at = min(options)
        ids[at : at + 2] = [merged]
    return ids


def replace(ids, pair, merged):
    result, at = [], 0
    while at < len(ids):
        found = tuple(ids[at : at + 2]) == pair
        result.append(merged if found else ids[at])
        at += 1 + found
    return result
