"""The scripts that have no spaces between words, and the characters that count as punctuation."""

# Kernels compile these values in. Because this file names tokenmill.core.kernels, an edit to it compiles them again.

# As ranges for a character class of a regular expression.
HAN = "\u3005-\u3007\u3400-\u4dbf\u4e00-\ua48f\uf900-\ufaff\U00020000-\U0003ffff"  # and Yi
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Bopomofo.
UNSPACED = HAN + "\u0e00-\u109f\u1780-\u17ff\u3040-\u312f\u31f0-\u31ff\uff66-\uff9f"


def _characters(ranges: str) -> frozenset[str]:
    bounds = [[int(code, 16) for code in span.split("-")] for span in ranges.split()]
    return frozenset(chr(code) for span in bounds for code in range(span[0], span[-1] + 1))


# Both sets are datatrove's, since each decision must equal its own.

# ASCII's signs, the control characters, and common quotation marks and CJK signs.
PUNCTUATION = _characters(
    """0-8 B-1F 21-2F 3A-40 5B-60 7B-9F AB B4 BB 2013-2014 2019 201C-201E 2026 2236 2501 25BA 3001-3002 3008-300D
    3010-3011 FF01 FF05 FF08-FF09 FF0C FF0E FF11 FF1A-FF1B FF1F FF5E"""
)

# Unicode's Sentence_Terminal property, and a few Khmer signs.
SENTENCE_ENDS = _characters(
    """21 2E 3F 589 61D-61F 6D4 700-702 7F9 837 839 83D-83E 964-965 104A-104B 1362 1367-1368 166E 1735-1736 17D4-17D6
    17D9-17DA 1803 1809 1944-1945 1AA8-1AAB 1B5A-1B5B 1B5E-1B5F 1B7D-1B7E 1C3B-1C3C 1C7E-1C7F 203C-203D 2047-2049 2E2E
    2E3C 2E53-2E54 3002 A4FF A60E-A60F A6F3 A6F7 A876-A877 A8CE-A8CF A92F A9C8-A9C9 AA5D-AA5F AAF0-AAF1 ABEB FE52
    FE56-FE57 FF01 FF0E FF1F FF61 10A56-10A57 10F55-10F59 10F86-10F89 11047-11048 110BE-110C1 11141-11143 111C5-111C6
    111CD 111DE-111DF 11238-11239 1123B-1123C 112A9 1144B-1144C 115C2-115C3 115C9-115D7 11641-11642 1173C-1173E 11944
    11946 11A42-11A43 11A9B-11A9C 11C41-11C42 11EF7-11EF8 11F43-11F44 16A6E-16A6F 16AF5 16B37-16B38 16B44 16E98 1BC9F
    1DA88"""
)
