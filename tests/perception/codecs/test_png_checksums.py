"""libpng and Pillow decode a PNG whose pixels fail their checksum. No decoder of ours may."""

import struct
import zlib

import numpy as np
import pytest

from gtpipe.perception.codecs.decoders import decode_colors, is_opaque
from gtpipe.perception.codecs.photos import decode_indices, decode_photo
from gtpipe.perception.codecs.png_files import as_rgb_png
from gtpipe.perception.codecs.samples import decode_samples
from gtpipe.perception.io.source_files import Damage, DamagedFileError

SIZE = 4, 6
# The colour type, the bits of a channel, and the bytes of a pixel.
FORMS = {"grey": (0, 8, 1), "rgb": (2, 8, 3), "palette": (3, 8, 1), "rgba": (6, 8, 4), "16 bits": (2, 16, 6)}


def png(form, damaged=None):
    """Every byte of its pixels is 1. The chunk that is `damaged` has a wrong checksum."""
    color_type, bits, pixel = FORMS[form]
    chunks = {
        b"IHDR": struct.pack(">IIBB3x", *SIZE[::-1], bits, color_type),
        **({b"PLTE": bytes([0, 0, 0, 1, 1, 1])} if form == "palette" else {}),
        b"IDAT": zlib.compress((b"\0" + b"\1" * pixel * SIZE[1]) * SIZE[0]),
        b"tEXt": b"Comment\0",
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        len(body).to_bytes(4) + name + body + (zlib.crc32(name + body) ^ (name == damaged)).to_bytes(4)
        for name, body in chunks.items()
    )


@pytest.mark.parametrize("form", FORMS)
def test_every_decoder_refuses_a_wrong_checksum(tmp_path, form):
    file = tmp_path / "a.png"
    decoders = [decode_colors, is_opaque, decode_samples, lambda path, size: decode_photo(path.read_bytes(), size)]
    decoders += [lambda path, size: decode_indices(path.read_bytes(), size)] * (form in ("grey", "palette"))
    file.write_bytes(png(form))
    assert (decode_colors(file, SIZE) == 1).all() and all(np.size(decode(file, SIZE)) for decode in decoders)
    for chunk in [b"IHDR", b"IDAT", *[b"PLTE"] * (form == "palette")]:
        file.write_bytes(content := png(form, chunk))
        assert as_rgb_png(content, *SIZE) is None
        for decode in decoders:
            with pytest.raises((Damage, DamagedFileError), match="cut off or damaged"):
                decode(file, SIZE)


def test_a_damaged_comment_does_not_spoil_the_pixels(tmp_path):
    (tmp_path / "a.png").write_bytes(png("rgb", b"tEXt"))
    assert (decode_colors(tmp_path / "a.png", SIZE) == 1).all()
