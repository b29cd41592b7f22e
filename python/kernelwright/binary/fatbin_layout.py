"""The headers of a fatbin. The launcher writes them too, so this needs no other package."""

import struct

FATBIN_MAGIC = 0xBA55ED50
FATBIN_HEADER = struct.Struct("<I2xHQ")
IMAGE_HEADER = struct.Struct("<H2xIQIIHHIIIQ8xQ")
#: A kind of image of our own, for the job that `install --lazy` leaves in place of the kernels.
DEFERRED = 0x4B57


def deferred_fatbin(job: bytes) -> bytes:
    """Return a fatbin whose one image is the job."""
    padded = job + bytes(-len(job) % 8)
    image = IMAGE_HEADER.pack(DEFERRED, IMAGE_HEADER.size, len(padded), *[0] * 9) + padded
    return FATBIN_HEADER.pack(FATBIN_MAGIC, FATBIN_HEADER.size, len(image)) + image
