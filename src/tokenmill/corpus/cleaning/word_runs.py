"""How much text matches a benchmark, and the scripts in which that cannot be told by spaces."""

# Kernels compile these values in. Because this file names tokenmill.core.kernels, an edit to it compiles them again.
RUN_WORDS, LEAST_WORDS = 13, 8

# As ranges for a character class of a regular expression.
HAN = "\u3005-\u3007\u3400-\u4dbf\u4e00-\ua48f\uf900-\ufaff\U00020000-\U0003ffff"  # and Yi
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Bopomofo.
UNSPACED = HAN + "\u0e00-\u109f\u1780-\u17ff\u3040-\u312f\u31f0-\u31ff\uff66-\uff9f"
