"""The chunker cuts a tile of ASCII in one way, and any other tile in another. The two must meet anywhere."""

import random

import pytest

from tests.words.test_splitting import assert_same_words


@pytest.mark.kernel
@pytest.mark.parametrize("pipeline", ["gpt2", "llama3"])
@pytest.mark.parametrize("other", ["", "é", "中 ", "\xa0"])
def test_another_character_or_the_end_anywhere_around_the_edge_of_a_tile(pipeline, other):
    plain = "".join(random.Random(0).choices("ab1 .'s\n", k=2200))
    places = [*range(36), *range(1015, 1062), *range(2040, 2090)]
    assert_same_words(pipeline, [plain[:at] + other + plain[at:] if other else plain[: at + 1] for at in places])
