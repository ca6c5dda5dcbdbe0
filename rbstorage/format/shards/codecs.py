"""The codecs, by the name that a shard's record gives. All are lossless.

To add one: subclass `Codec`, list it in `CODECS`, and give it a name in a new format version.
Loops over bytes that it needs go in `rbstorage.kernel`.
"""

import threading
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import zstandard

from rbstorage import kernel
from rbstorage.format.planes import PlaneKind
from rbstorage.format.schema import CARRIERS
from rbstorage.format.shards.record import ENCODING_SHIFT, NO_CODEC
from rbstorage.kernel import DIGEST_BYTES, NewPlanes, StoredPlanes
from rbstorage.system.io import Bytes

# How one entry is encoded. LEVELS is zstd over the uint8 image of a float plane.
RAW, ZSTD, LEVELS, DELTA = 0, 1, 2, 3
# A DELTA entry starts with a byte for its form, and three for the distance back to its base.
DELTA_HEAD_BYTES = 4
# The form is in the low bits of that byte. These are patches on the same plane at an earlier step.
FORM_MASK, PATCH_FORMS = 15, (0, 1, 4)
MAX_REFERENCE_BYTES = 2**22
# Compression that saves less than a tenth is not worth slower sampling.
WORTHWHILE_RATIO = 0.9

# Negative levels skip Huffman coding, which is what makes decoding quick.
ZSTD_LEVEL = -1
_REFERENCE_PLANES = 16
_REFERENCE_BYTES = 2**17
_MAX_WINDOW_BYTES = 2**24

# Encoded planes end to end, and each one's size with its encoding, as in an entry.
Encoded = tuple[bytes, np.ndarray]


class CodecError(Exception):
    """The bytes are not what the codec wrote."""


class Codec:
    """Encodes and decodes the planes of one shard. This one stores them as they are.

    A shard may keep a *reference*: a few typical planes, which the others are encoded against.
    """

    # Its number in a shard's header.
    number = 0
    has_reference = False
    # Whether a plane may be a patch on an earlier one. Then the kernel decodes the whole shard.
    has_bases = False

    def __init__(self, kind: PlaneKind, reference: bytes) -> None:
        self._kind, self._reference = kind, reference

    @staticmethod
    def reference_positions(kind: PlaneKind, candidates: int) -> np.ndarray:
        """Which of `candidates` consecutive planes make the reference of the next shard."""
        return np.zeros(0, np.int64)

    @staticmethod
    def pack_reference(planes: Sequence[Bytes], kind: PlaneKind) -> bytes:
        return b""

    def encode(self, planes: Sequence[Bytes], room_bytes: int) -> Encoded:
        """Encode planes until they fill `room_bytes`. The kernel does so for the other codecs."""
        raise NotImplementedError

    def decode(self, blobs: Sequence[Bytes], encoding: int, out: np.ndarray) -> None:
        """Decode entries of one encoding into the rows of contiguous uint8 `out`."""
        joined = b"".join(blobs)
        if encoding != RAW or len(joined) != out.size:
            raise CodecError("an entry's encoding or size does not suit its planes")
        out[...] = np.frombuffer(joined, np.uint8).reshape(out.shape)


class ZstdCodec(Codec):
    """Compresses each plane alone, with the reference as a dictionary."""

    number, has_reference = 1, True

    def __init__(self, kind: PlaneKind, reference: bytes) -> None:
        super().__init__(kind, reference)
        # Threads decode side by side, and a decompressor serves one at a time.
        self._of_thread = threading.local()

    @staticmethod
    def reference_positions(kind: PlaneKind, candidates: int) -> np.ndarray:
        if kind.plane_bytes * 3 > MAX_REFERENCE_BYTES:
            return np.zeros(0, np.int64)
        pixels = kind.plane_bytes // CARRIERS[kind.dtype].itemsize
        wanted = min(max(_REFERENCE_BYTES // pixels, 3), _REFERENCE_PLANES, max(kind.slots // 8, 1))
        count = min(wanted, candidates)
        step = max(candidates // max(count, 1), 1)
        # A step that is a multiple of 3 would see only one colour of RGB frames.
        step -= step % 3 == 0
        return np.arange(candidates - 1, -1, -step)[:count][::-1]

    @staticmethod
    def pack_reference(planes: Sequence[Bytes], kind: PlaneKind) -> bytes:
        """Empty where the planes look like noise."""
        pairs = ((plane, kernel.to_levels(plane, kind.dtype)) for plane in planes)
        content = b"".join(plane if levels is None else levels.data for plane, levels in pairs)
        content = content[:MAX_REFERENCE_BYTES]
        packed = zstandard.ZstdCompressor(level=3).compress(content)
        return packed if len(packed) < WORTHWHILE_RATIO * len(content) else b""

    def _dictionary(self) -> zstandard.ZstdCompressionDict | None:
        if not self._reference:
            return None
        try:
            if not 0 < zstandard.frame_content_size(self._reference) <= MAX_REFERENCE_BYTES:
                raise CodecError("its reference planes have an impossible size")
            content = zstandard.ZstdDecompressor().decompress(self._reference)
        except zstandard.ZstdError as error:
            raise CodecError(str(error)) from error
        return zstandard.ZstdCompressionDict(content, dict_type=zstandard.DICT_TYPE_RAWCONTENT)

    @cached_property
    def _compressor(self) -> zstandard.ZstdCompressor:
        dictionary = self._dictionary()
        parameters = zstandard.ZstdCompressionParameters.from_level(
            ZSTD_LEVEL,
            source_size=self._kind.plane_bytes,
            dict_size=0 if dictionary is None else len(dictionary),
            hash_log=15,
            min_match=6,
            write_dict_id=0,
        )
        if dictionary is not None:
            dictionary.precompute_compress(compression_params=parameters)
        return zstandard.ZstdCompressor(dict_data=dictionary, compression_params=parameters)

    @property
    def _decompressor(self) -> zstandard.ZstdDecompressor:
        made: dict[str, zstandard.ZstdDecompressor] = vars(self._of_thread)
        if not made:
            made["decompressor"] = zstandard.ZstdDecompressor(self._dictionary(), _MAX_WINDOW_BYTES)
        return made["decompressor"]

    def encode(self, planes: Sequence[Bytes], room_bytes: int) -> Encoded:
        compress, blobs, sizes = self._compressor.compress, [], []
        for plane in planes:
            levels = kernel.to_levels(plane, self._kind.dtype)
            blob, encoding = (
                (compress(plane), ZSTD) if levels is None else (compress(levels.data), LEVELS)
            )
            if len(blob) >= len(plane):
                blob, encoding = plane, RAW
            if (room_bytes := room_bytes - len(blob)) < 0:
                break
            blobs.append(blob)
            sizes.append(len(blob) | encoding << ENCODING_SHIFT)
        return b"".join(blobs), np.array(sizes, np.int64)

    def decode(self, blobs: Sequence[Bytes], encoding: int, out: np.ndarray) -> None:
        if encoding == ZSTD:
            self._decompress(blobs, out)
        elif encoding == LEVELS and self._kind.dtype in kernel.LEVEL_DTYPES:
            values = out.view(self._kind.dtype)
            levels = np.empty(values.shape, np.uint8)
            self._decompress(blobs, levels)
            kernel.from_levels(levels, values)
        else:
            super().decode(blobs, encoding, out)

    def _decompress(self, blobs: Sequence[Bytes], out: np.ndarray) -> None:
        try:
            reader = self._decompressor.stream_reader(b"".join(blobs), read_across_frames=True)
            decoded_bytes = reader.readinto(out.data)
        except zstandard.ZstdError as error:
            raise CodecError(str(error)) from error
        if decoded_bytes != out.size:
            raise CodecError(f"{decoded_bytes:,} of {out.size:,} bytes could be decoded")


class DeltaCodec(Codec):
    """Stores a plane as its difference from an earlier one. The kernel does the work."""

    number, has_bases = 2, True


CODECS: dict[str, type[Codec]] = {NO_CODEC: Codec, "zstd": ZstdCodec, "delta": DeltaCodec}


def chunk_compressor() -> zstandard.ZstdCompressor:
    """For zarr chunks, which any reader must decode, and so have no reference."""
    return zstandard.ZstdCompressor(level=ZSTD_LEVEL)


def trial_ratio(
    planes: list[Bytes], kind: PlaneKind, name: str, lag: int = 1, frame_planes: int = 1
) -> float:
    """Compressed over raw bytes, measured on distinct planes in the order that they arrived.

    A plane is most like the one `lag` before it.
    """
    if not planes or not kind.plane_bytes or (kind.chunk_planes and not kind.chunk_zstd):
        return 1.0
    raw_bytes = len(planes) * kind.plane_bytes
    if kind.chunk_planes:
        compress, step = chunk_compressor().compress, kind.chunk_planes
        chunks = (b"".join(planes[at : at + step]) for at in range(0, len(planes), step))
        return sum(len(compress(chunk)) for chunk in chunks) / raw_bytes
    codec = CODECS[name]
    if codec.has_bases:
        joined, slots = np.frombuffer(b"".join(planes), np.uint8), np.arange(len(planes))
        new = NewPlanes(joined, bytes(DIGEST_BYTES * len(planes)), slots - lag, slots, slots.copy())
        blank = StoredPlanes(0, 0, b"", b"", has_patches=True)
        stored, _ = kernel.encode(blank, kind.byte_shape, frame_planes, new, 0, raw_bytes)
        return len(stored) / raw_bytes
    if not codec.has_reference:
        return 1.0
    earlier, later = planes[: len(planes) // 2], planes[len(planes) // 2 :]
    chosen = [earlier[at] for at in codec.reference_positions(kind, len(earlier))]
    reference = codec.pack_reference(chosen, kind)
    encoded, _ = codec(kind, reference).encode(later, raw_bytes)
    return (len(encoded) / len(later) + len(reference) / kind.slots) / kind.plane_bytes
