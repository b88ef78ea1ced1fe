"""The checksum of TensorFlow's own file formats."""

import google_crc32c


def checksum_of(content: bytes) -> int:
    """Returns a CRC-32C, rotated and offset as bundles, tables and record files store it."""
    crc = int(google_crc32c.value(content))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
