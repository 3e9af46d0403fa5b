"""How a byte-level vocabulary writes each byte as one visible character."""

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]

BYTE_CHARACTERS = "".join(chr(byte if byte in _VISIBLE else 256 + _HIDDEN.index(byte)) for byte in range(256))
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]  # for a model of characters that falls back to bytes
_TO_BYTES = {ord(character): byte for byte, character in enumerate(BYTE_CHARACTERS)}


def spell_bytes(raw: bytes) -> str:
    return raw.decode("latin-1").translate(BYTE_CHARACTERS)


def unspell_bytes(token: str) -> bytes:
    return token.translate(_TO_BYTES).encode("latin-1")
