"""The picture of a video is the one that a player shows."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import Image

from reelvec import MediaError, read_frames
from reelvec.media import AS_VIEWERS_SHOW, FIRST_REVISION
from reelvec.media import video as _pyav
from reelvec.media.preprocess import Preprocess
from reelvec.media.reader import open_media
from reelvec.media.requests import Abilities, View
from reelvec.media.stills.icc import rgb_profile
from reelvec.media.worker import find_route
from reelvec.media.writing import render
from support.clips import middles, revision_of, write_numbered

SIZE = (128, 96)
PAN = "-f lavfi -i testsrc2=s={}:r=50:d=1.6,scroll=h=0.02,interlace=lowpass=0:scan={}"
FIELDS = "-flags +ildct+ilme"
INTERLACED = {
    "camcorder.mts": ("128x96", "tff", f"-top 1 -c:v libx264 -g 12 {FIELDS}"),
    "open_gop.mp4": ("128x96", "bff", f"-c:v libx264 -g 12 -x264-params open-gop=1 {FIELDS}"),
    "disc.vob": ("128x96", "tff", f"-top 1 -c:v mpeg2video -bf 2 {FIELDS}"),
    "raw.h264": ("128x96", "tff", f"-top 1 -c:v libx264 {FIELDS}"),
    "tape.avi": ("720x576", "bff", "-c:v dvvideo -pix_fmt yuv420p -frames:v 6"),
    "marked_by_container.mkv": ("128x96", "bff", "-c:v huffyuv -field_order bb"),
}


def error(picture, right):
    return np.abs(np.asarray(picture, int) - np.asarray(right)).mean()


def deinterlaced(path, parity):
    """Every frame, through one filter from the file's start to its end."""
    with av.open(path) as container:
        frames = list(container.decode(video=0))
        graph = av.filter.Graph()
        source = graph.add_buffer(container.streams.video[0])
    graph.link_nodes(source, graph.add("yadif", parity=parity), graph.add("buffersink"))
    for frame in (*frames, None):
        graph.vpush(frame)
    return np.stack([graph.vpull().to_ndarray(format="rgb24") for _ in frames])


@pytest.mark.parametrize("name", INTERLACED)
def test_interlaced_frames_equal_those_of_a_deinterlacing_player(
    name, ffmpeg, tmp_path, monkeypatch
):
    size, parity, codec = INTERLACED[name]
    ffmpeg(PAN.format(size, parity), codec, path := tmp_path / name)
    right = deinterlaced(path, parity)
    if path.suffix not in (".vob", ".h264"):
        monkeypatch.delattr(_pyav.Video, "_decode_fully")
    for count in (1, 3, len(right)):
        assert np.array_equal(read_frames(path, count).pixels, right[middles(len(right), count)])


def test_a_broadcast_that_turns_interlaced_is_revised(ffmpeg, tmp_path):
    ffmpeg(PAN.format("128x96", "tff"), "-c:v libx264", FIELDS, tmp_path / "fields.ts")
    path = write_numbered(tmp_path / "broadcast.ts", 40)
    path.write_bytes(path.read_bytes() + (tmp_path / "fields.ts").read_bytes())
    assert revision_of(path) == AS_VIEWERS_SHOW


@pytest.mark.parametrize("codec", ["libx264 -f mpegts", "mpeg2video -bf 2 -f vob"])
def test_a_broadcast_that_turns_wide_is_shown_wide(codec, ffmpeg, clip, tmp_path):
    parts = (ffmpeg("-i", clip, f"-aspect {ratio} -c:v {codec} -") for ratio in ("4:3", "16:9"))
    (tmp_path / "broadcast").write_bytes(b"".join(parts))
    with open_media(str(tmp_path / "broadcast")) as media:
        pictures = media.pictures(media.timeline.times_us.tolist())
        assert [picture.width for picture in pictures] == [128] * 5 + [171] * 5


def add_box(path, kind, content):
    """Put a box at the end of the video's sample description."""
    data = bytearray(path.read_bytes())
    box = struct.pack(">I4s", len(content) + 8, kind) + content
    start = data.rindex(b"moov") - 4
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = data.index(parent, start) - 4
        [length] = struct.unpack_from(">I", data, start)
        struct.pack_into(">I", data, start, length + len(box))
    path.write_bytes(data[: start + length] + box + data[start + length :])
    return path


def add_aperture(path, width, height, across, down):
    return add_box(path, b"clap", struct.pack(">8i", width, 1, height, 1, across, 1, down, 1))


def set_matrix(path, a, b, c, d):
    data = bytearray(path.read_bytes())
    numbers = (round(number * 65536) for number in (a, b, 0, c, d))
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, *numbers)
    path.write_bytes(data)
    return path


@pytest.fixture
def clip(tmp_path):
    return write_numbered(tmp_path / "clip.mov", 5)


def test_a_clean_aperture_is_cut_out_before_the_picture_is_turned(clip):
    [whole] = read_frames(clip, 1).pixels
    set_matrix(add_aperture(clip, 80, 60, -10, 4), 0, 1, -1, 0)
    assert np.array_equal(read_frames(clip, 1).pixels[0], np.rot90(whole[22:82, 14:94], -1))


@pytest.mark.parametrize("aperture", [(*SIZE, 0, 0), (500, 60, 0, 0), (0, 0, 0, 0)])
def test_an_aperture_that_is_no_part_of_the_frame_changes_nothing(aperture, clip):
    assert revision_of(add_aperture(clip, *aperture)) == FIRST_REVISION


def test_a_matroska_crop_is_cut_out(ffmpeg, clip, tmp_path):
    # The elements that give the colours make room for a crop of the same length.
    colours = "-color_primaries bt709 -color_trc bt709 -write_crc32 0"
    ffmpeg("-i", clip, "-c copy", colours, path := tmp_path / "clip.mkv")
    [whole] = read_frames(path, 1).pixels
    data = path.read_bytes()
    start = data.index(b"\x55\xb0")
    length = 3 + (data[start + 2] & 0x7F)
    crop = b"\x54\xbb\x81\x10\x54\xdd\x81\x08"
    void = bytes([0xEC, 0x80 + length - len(crop) - 2])
    path.write_bytes(data[:start] + (crop + void).ljust(length, b"\0") + data[start + length :])
    assert np.array_equal(read_frames(path, 1).pixels[0], whole[16:, :-8])


def test_a_tilt_is_applied_as_ffmpeg_applies_it(ffmpeg, clip, tmp_path):
    set_matrix(clip, 0.866, 0.5, -0.5, 0.866)
    ffmpeg("-i", clip, "-vf select=eq(n\\,2) -frames:v 1", tmp_path / "right.png")
    assert error(read_frames(clip, 1).pixels[0], Image.open(tmp_path / "right.png")) < 6


def test_a_turn_is_seen_in_a_matrix_that_also_stretches(clip):
    assert read_frames(set_matrix(clip, 0, 1, -0.4, 0), 1).pixels.shape[2] == SIZE[1]


@pytest.fixture
def patches(tmp_path):
    colours = np.random.default_rng(0).integers(20, 236, (6, 8, 3), np.uint8)
    Image.fromarray(colours).resize(SIZE, Image.Resampling.NEAREST).save(tmp_path / "patches.png")
    return tmp_path / "patches.png"


def encode_in(ffmpeg, patches, primaries, curve, tagged=True):
    source = "tin=iec61966-2-1:pin=bt709:min=gbr:rin=pc"
    convert = f"format=gbrp16le,zscale={source}:t={curve}:p={primaries}:m=bt709:r=tv"
    tags = (primaries, curve) if tagged else ("unknown", "unknown")
    output = "-colorspace bt709 -color_primaries {} -color_trc {} -qp 0".format(*tags)
    path = patches.with_suffix(".mov")
    ffmpeg("-i", patches, f"-vf {convert},format=yuv444p10le -c:v libx264", output, path)
    return path


@pytest.mark.parametrize(
    ("primaries", "curve"),
    [("bt2020", "iec61966-2-1"), ("smpte432", "iec61966-2-1"), ("bt709", "linear")],
)
def test_tagged_colours_are_converted(primaries, curve, ffmpeg, patches):
    path = encode_in(ffmpeg, patches, primaries, curve)
    assert error(read_frames(path, 1).pixels[0], Image.open(patches)) < 2


def test_a_colour_profile_is_followed(ffmpeg, patches):
    display_p3 = rgb_profile((0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06), None)
    path = encode_in(ffmpeg, patches, "smpte432", "iec61966-2-1", tagged=False)
    add_box(path, b"colr", b"prof" + display_p3)
    assert error(read_frames(path, 1).pixels[0], Image.open(patches)) < 2


def tag(ffmpeg, clip, tags):
    ffmpeg("-i", clip, f"-c copy -bsf:v h264_metadata={tags}", path := clip.with_name("tags.mp4"))
    return path


@pytest.mark.parametrize(
    "tags", ["colour_primaries=5:transfer_characteristics=5", "matrix_coefficients=3"]
)
def test_careless_colour_tags_leave_the_picture_as_it_is(tags, ffmpeg, clip):
    assert np.array_equal(read_frames(tag(ffmpeg, clip, tags)).pixels, read_frames(clip).pixels)


def test_an_unknown_colour_matrix_is_named(ffmpeg, clip):
    with pytest.raises(MediaError, match="colour matrix, number 14, is not supported"):
        read_frames(tag(ffmpeg, clip, "matrix_coefficients=14"))


def write_transparent(ffmpeg, path, codec, clear_columns):
    pixels = np.full((96, 128, 4), (200, 0, 0, 255), np.uint8)
    pixels[:, :clear_columns, 3] = 0
    Image.fromarray(pixels).save(source := path.with_suffix(".png"))
    ffmpeg("-loop 1 -i", source, "-frames:v 3 -c:v", codec, path)
    return path


@pytest.mark.parametrize("codec", ["libvpx -auto-alt-ref 0", "libvpx-vp9"])
def test_a_transparent_webm_lies_over_white(codec, ffmpeg, tmp_path):
    path = write_transparent(ffmpeg, tmp_path / "a.webm", f"{codec} -pix_fmt yuva420p", 64)
    assert error(read_frames(path, 1).pixels[0, 48, [10, 110]], [[255] * 3, [200, 0, 0]]) < 3


def test_a_thumbnail_of_a_webm_whose_transparency_has_other_keyframes(
    ffmpeg, tmp_path, monkeypatch
):
    monkeypatch.setattr("reelvec.media.video._EXCERPT_LEAST_BYTES", 0)
    for name, gop in (("colour.webm", 5), ("alpha.webm", 100)):
        options = f"-c:v libvpx -auto-alt-ref 0 -pix_fmt yuva420p -g {gop}"
        ffmpeg("-f lavfi -i testsrc2=s=128x96:d=1", options, tmp_path / name)
    with (
        av.open(tmp_path / "colour.webm") as colour,
        av.open(tmp_path / "alpha.webm") as alpha,
        av.open(tmp_path / "a.webm", "w") as joined,
    ):
        stream = joined.add_stream_from_template(colour.streams.video[0])
        stream.metadata["alpha_mode"] = "1"
        for packet, other in zip(colour.demux(), alpha.demux(), strict=True):
            if packet.size:
                packet.set_sidedata(other.get_sidedata("matroska_block_additional"))
                packet.stream = stream
                joined.mux(packet)
    with open_media(str(tmp_path / "a.webm")) as media:
        assert Image.open(io.BytesIO(render(media, View(0.9, 128)))).size == (128, 96)


def test_the_spare_byte_of_a_32_bit_avi_is_not_transparency(ffmpeg, tmp_path):
    path = write_transparent(ffmpeg, tmp_path / "a.avi", "rawvideo -pix_fmt bgra", 128)
    assert read_frames(path, 1).pixels[0, 48, 10].tolist() == [200, 0, 0]


def test_an_encrypted_video_is_refused(ffmpeg, clip, tmp_path):
    keys = f"-encryption_key {'1' * 32} -encryption_kid {'2' * 32}"
    ffmpeg("-i", clip, "-c copy -encryption_scheme cenc-aes-ctr", keys, tmp_path / "locked.mp4")
    with pytest.raises(MediaError, match="the video is encrypted"):
        read_frames(tmp_path / "locked.mp4")


@pytest.fixture(params=["plain", "cropped", "tilted", "wide_gamut", "interlaced", "transparent"])
def kind(request):
    return request.param


@pytest.fixture
def video(kind, ffmpeg, clip, tmp_path):
    if kind == "interlaced":
        ffmpeg(PAN.format("128x96", "tff"), "-c:v libx264", FIELDS, clip)
    changes = {
        "cropped": lambda: add_aperture(clip, 80, 60, 10, 0),
        "tilted": lambda: set_matrix(clip, 0.866, 0.5, -0.5, 0.866),
        "wide_gamut": lambda: tag(ffmpeg, clip, "colour_primaries=9"),
        "transparent": lambda: write_transparent(
            ffmpeg, tmp_path / "a.webm", "libvpx-vp9 -pix_fmt yuva420p", 64
        ),
    }
    with open_media(str(changes[kind]() if kind in changes else clip)) as media:
        yield media


def test_only_a_video_that_is_shown_anew_is_revised(kind, video):
    assert video.revision() == (FIRST_REVISION if kind == "plain" else AS_VIEWERS_SHOW)


def test_only_a_plain_video_is_given_to_dali(kind, video):
    formats = frozenset({("mov", "h264"), ("matroska", "vp9")})
    able = Abilities(formats, frozenset({"yuv420p"}), odd_sizes=False)
    preprocess = Preprocess(32, 32, None, False, "bicubic", (), ())
    assert (find_route(video, [0], preprocess, able) is not None) == (kind == "plain")


def test_arrays_equal_pictures(video):
    assert np.array_equal(next(video.arrays([0])), next(video.pictures([0])))


def test_a_shrunk_picture_is_the_same_picture(video):
    [small] = video.pictures([0], side=30)
    [full] = video.pictures([0])
    assert error(*(picture.resize((8, 6), Image.Resampling.BOX) for picture in (small, full))) < 5
