"""The codecs, by the name that a shard's record gives. All are lossless.

To add one: subclass `Codec`, list it in `CODECS`, and give it a name in a new format version.
Loops over bytes that it needs go in `rbstorage.kernel`.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import zstandard

from rbstorage import kernel
from rbstorage.format.planes import PlaneKind
from rbstorage.format.schema import CARRIERS
from rbstorage.format.shards.record import NO_CODEC
from rbstorage.system.io import Bytes

# How one entry is encoded. LEVELS is zstd over the uint8 image of a float plane.
RAW, ZSTD, LEVELS = 0, 1, 2
MAX_REFERENCE_BYTES = 2**22
# Compression that saves less than a tenth is not worth slower sampling.
WORTHWHILE_RATIO = 0.9

# Negative levels skip Huffman coding, which is what makes decoding quick.
ZSTD_LEVEL = -1
_REFERENCE_PLANES = 16
_REFERENCE_BYTES = 2**17
_MAX_WINDOW_BYTES = 2**24


class CodecError(Exception):
    """The bytes are not what the codec wrote."""


class Codec:
    """Encodes and decodes the planes of one shard. This one stores them as they are.

    A shard may keep a *reference*: a few typical planes, which the others are encoded against.
    """

    def __init__(self, kind: PlaneKind, reference: bytes) -> None:
        self._kind, self._reference = kind, reference

    @staticmethod
    def reference_positions(kind: PlaneKind, candidates: int) -> np.ndarray:
        """Which of `candidates` consecutive planes make the reference of the next shard."""
        return np.zeros(0, np.int64)

    @staticmethod
    def pack_reference(planes: Sequence[Bytes], kind: PlaneKind) -> bytes:
        return b""

    def encode(self, planes: list[Bytes], room_bytes: int) -> tuple[list[Bytes], list[int]]:
        """Blobs and their encodings. It may stop after the first that passes `room_bytes`."""
        return planes, [RAW] * len(planes)

    def decode(self, blobs: Sequence[Bytes], encoding: int, out: np.ndarray) -> None:
        """Decode entries of one encoding into the rows of contiguous uint8 `out`."""
        joined = b"".join(blobs)
        if encoding != RAW or len(joined) != out.size:
            raise CodecError("an entry's encoding or size does not suit its planes")
        out[...] = np.frombuffer(joined, np.uint8).reshape(out.shape)


class ZstdCodec(Codec):
    """Compresses each plane alone, with the reference as a dictionary."""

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

    @cached_property
    def _decompressor(self) -> zstandard.ZstdDecompressor:
        return zstandard.ZstdDecompressor(self._dictionary(), max_window_size=_MAX_WINDOW_BYTES)

    def encode(self, planes: list[Bytes], room_bytes: int) -> tuple[list[Bytes], list[int]]:
        compress, blobs, encodings = self._compressor.compress, [], []
        for plane in planes:
            levels = kernel.to_levels(plane, self._kind.dtype)
            blob = compress(plane if levels is None else levels.data)
            is_smaller = len(blob) < len(plane)
            blobs.append(blob if is_smaller else plane)
            encodings.append(RAW if not is_smaller else ZSTD if levels is None else LEVELS)
            room_bytes -= len(blobs[-1])
            if room_bytes < 0:
                break
        return blobs, encodings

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


CODECS: dict[str, type[Codec]] = {NO_CODEC: Codec, "zstd": ZstdCodec}


def chunk_compressor() -> zstandard.ZstdCompressor:
    """For zarr chunks, which any reader must decode, and so have no reference."""
    return zstandard.ZstdCompressor(level=ZSTD_LEVEL)


def trial_ratio(planes: list[Bytes], kind: PlaneKind, name: str = "zstd") -> float:
    """Compressed over raw bytes, measured on distinct planes in the order that they arrived."""
    if not planes or not kind.plane_bytes or (kind.chunk_planes and not kind.chunk_zstd):
        return 1.0
    raw_bytes = len(planes) * kind.plane_bytes
    if kind.chunk_planes:
        compress, step = chunk_compressor().compress, kind.chunk_planes
        chunks = (b"".join(planes[at : at + step]) for at in range(0, len(planes), step))
        return sum(len(compress(chunk)) for chunk in chunks) / raw_bytes
    codec, earlier, later = CODECS[name], planes[: len(planes) // 2], planes[len(planes) // 2 :]
    chosen = [earlier[at] for at in codec.reference_positions(kind, len(earlier))]
    reference = codec.pack_reference(chosen, kind)
    blobs, _ = codec(kind, reference).encode(later, raw_bytes)
    return (sum(map(len, blobs)) / len(later) + len(reference) / kind.slots) / kind.plane_bytes
