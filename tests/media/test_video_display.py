"""The picture of a video is the one that a player shows."""

import struct

import av
import numpy as np
import pytest
from PIL import Image

from reelvec import MediaError, read_frames
from reelvec.media import AS_VIEWERS_SHOW, FIRST_REVISION
from reelvec.media.colour import rgb_profile
from reelvec.media.preprocess import Preprocess
from reelvec.media.reader import open_media
from reelvec.media.requests import DaliAbilities
from reelvec.media.video import Video
from reelvec.media.worker import plan_for_dali
from support.clips import middles, revision_of, write_numbered
from support.photos import shown

WIDTH, HEIGHT = 128, 96
AS_FIELDS = "-flags +ildct+ilme"
INTERLACED = {  # each file's size, its first field and its encoder's options
    "camcorder.mts": ("128x96", "tff", f"-top 1 -c:v libx264 -g 12 {AS_FIELDS}"),
    "open_gop.mp4": ("128x96", "bff", f"-c:v libx264 -g 12 -x264-params open-gop=1 {AS_FIELDS}"),
    "disc.vob": ("128x96", "tff", f"-top 1 -c:v mpeg2video -bf 2 {AS_FIELDS}"),
    "raw.h264": ("128x96", "tff", f"-top 1 -c:v libx264 {AS_FIELDS}"),
    "tape.avi": ("720x576", "bff", "-c:v dvvideo -pix_fmt yuv420p -frames:v 6"),
    "marked_by_container.mkv": ("128x96", "bff", "-c:v huffyuv -field_order bb"),
}


@pytest.fixture
def clip(tmp_path):
    return write_numbered(tmp_path / "clip.mov", 5)


def mean_difference(picture, expected):
    return np.abs(np.asarray(picture, int) - np.asarray(expected)).mean()


def interlaced_pan(size="128x96", parity="tff"):
    """Return ffmpeg's options for an input in which each field shows another moment."""
    return (
        f"-f lavfi -i testsrc2=s={size}:r=50:d=1.6,scroll=h=0.02,interlace=lowpass=0:scan={parity}"
    )


def deinterlaced(path, parity):
    """Return every frame, passed through one filter from the file's start to its end."""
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
    path = tmp_path / name
    ffmpeg(interlaced_pan(size, parity), codec, path)
    expected = deinterlaced(path, parity)
    if path.suffix not in (".vob", ".h264"):  # which store no display times
        monkeypatch.delattr(Video, "_decode_fully")
    for count in (1, 3, len(expected)):
        sampled = middles(len(expected), count)
        assert np.array_equal(read_frames(path, count).pixels, expected[sampled])


def test_a_broadcast_that_turns_interlaced_is_revised(ffmpeg, tmp_path):
    ffmpeg(interlaced_pan(), "-c:v libx264", AS_FIELDS, tmp_path / "fields.ts")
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
    """Set the four terms of an MP4's display matrix that turn, mirror and stretch."""
    data = bytearray(path.read_bytes())
    numbers = (round(number * 65536) for number in (a, b, 0, c, d))
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, *numbers)
    path.write_bytes(data)
    return path


def test_a_mirroring_matrix_is_applied(clip):
    unmirrored = shown(clip)
    assert np.array_equal(shown(set_matrix(clip, -1, 0, 0, 1)), unmirrored[:, ::-1])


def test_a_clean_aperture_is_cut_out_before_the_picture_is_turned(clip):
    whole = shown(clip)
    set_matrix(add_aperture(clip, 80, 60, -10, 4), 0, 1, -1, 0)
    assert np.array_equal(shown(clip), np.rot90(whole[22:82, 14:94], -1))


@pytest.mark.parametrize("aperture", [(WIDTH, HEIGHT, 0, 0), (500, 60, 0, 0), (0, 0, 0, 0)])
def test_an_aperture_that_is_no_part_of_the_frame_changes_nothing(aperture, clip):
    assert revision_of(add_aperture(clip, *aperture)) == FIRST_REVISION


def test_a_matroska_crop_is_cut_out(ffmpeg, clip, tmp_path):
    # The elements that give the colours make room for a crop of the same length.
    colours = "-color_primaries bt709 -color_trc bt709 -write_crc32 0"
    path = tmp_path / "clip.mkv"
    ffmpeg("-i", clip, "-c copy", colours, path)
    whole = shown(path)
    data = path.read_bytes()
    start = data.index(b"\x55\xb0")
    length = 3 + (data[start + 2] & 0x7F)
    crop = b"\x54\xbb\x81\x10\x54\xdd\x81\x08"
    void = bytes([0xEC, 0x80 + length - len(crop) - 2])
    path.write_bytes(data[:start] + (crop + void).ljust(length, b"\0") + data[start + length :])
    assert np.array_equal(shown(path), whole[16:, :-8])


def test_a_tilt_is_applied_as_ffmpeg_applies_it(ffmpeg, clip, tmp_path):
    set_matrix(clip, 0.866, 0.5, -0.5, 0.866)
    ffmpeg("-i", clip, "-vf select=eq(n\\,2) -frames:v 1", tmp_path / "right.png")
    assert mean_difference(shown(clip), Image.open(tmp_path / "right.png")) < 6


def test_a_turn_is_seen_in_a_matrix_that_also_stretches(clip):
    _, shown_width, _ = shown(set_matrix(clip, 0, 1, -0.4, 0)).shape
    assert shown_width == HEIGHT


@pytest.fixture
def patches(tmp_path):
    """An sRGB picture of flat patches in many colours."""
    colours = np.random.default_rng(0).integers(20, 236, (6, 8, 3), np.uint8)
    path = tmp_path / "patches.png"
    Image.fromarray(colours).resize((WIDTH, HEIGHT), Image.Resampling.NEAREST).save(path)
    return path


def encode_in(ffmpeg, patches, primaries, curve, tagged=True):
    """Write the patches as a lossless video in another colour space."""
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
    assert mean_difference(shown(path), Image.open(patches)) < 2


def test_a_colour_profile_is_followed(ffmpeg, patches):
    display_p3 = rgb_profile((0.3127, 0.329, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06), None)
    path = encode_in(ffmpeg, patches, "smpte432", "iec61966-2-1", tagged=False)
    add_box(path, b"colr", b"prof" + display_p3)
    assert mean_difference(shown(path), Image.open(patches)) < 2


@pytest.mark.slow
def test_pq_video_is_tone_mapped(ffmpeg, tmp_path):
    to_pq = "zscale=tin=bt709:pin=bt709:min=bt709:t=smpte2084:p=bt2020:m=bt2020nc:npl=203"
    source = "-f lavfi -i color=0xD02020:s=64x64:d=0.2 -vf scale=out_color_matrix=bt709,"
    tags = "-colorspace bt2020nc -color_primaries bt2020 -color_trc smpte2084"
    ffmpeg(f"{source}format=yuv420p10le,{to_pq} {tags} -c:v libx264", tmp_path / "pq.mp4")
    red, green, blue = shown(tmp_path / "pq.mp4")[32, 32].tolist()
    assert red > 2.5 * max(green, blue)  # read as SDR, the ratio is about 1.5


def retagged(ffmpeg, clip, tags):
    """Copy a clip with other colour tags, and the same pixels."""
    path = clip.with_name("tags.mp4")
    ffmpeg("-i", clip, f"-c copy -bsf:v h264_metadata={tags}", path)
    return path


@pytest.mark.parametrize(
    "tags", ["colour_primaries=5:transfer_characteristics=5", "matrix_coefficients=3"]
)
def test_careless_colour_tags_leave_the_picture_as_it_is(tags, ffmpeg, clip):
    assert np.array_equal(
        read_frames(retagged(ffmpeg, clip, tags)).pixels, read_frames(clip).pixels
    )


def test_an_unknown_colour_matrix_is_named(ffmpeg, clip):
    with pytest.raises(MediaError, match="colour matrix, number 14, is not supported"):
        read_frames(retagged(ffmpeg, clip, "matrix_coefficients=14"))


def write_transparent(ffmpeg, path, codec, clear_columns):
    pixels = np.full((96, 128, 4), (200, 0, 0, 255), np.uint8)
    pixels[:, :clear_columns, 3] = 0
    source = path.with_suffix(".png")
    Image.fromarray(pixels).save(source)
    ffmpeg("-loop 1 -i", source, "-frames:v 3 -c:v", codec, path)
    return path


@pytest.mark.parametrize("codec", ["libvpx -auto-alt-ref 0", "libvpx-vp9"])
def test_a_transparent_webm_lies_over_white(codec, ffmpeg, tmp_path):
    path = write_transparent(ffmpeg, tmp_path / "a.webm", f"{codec} -pix_fmt yuva420p", 64)
    left_and_right = shown(path)[48, [10, 110]]
    assert mean_difference(left_and_right, [(255, 255, 255), (200, 0, 0)]) < 3


def test_the_spare_byte_of_a_32_bit_avi_is_not_transparency(ffmpeg, tmp_path):
    path = write_transparent(ffmpeg, tmp_path / "a.avi", "rawvideo -pix_fmt bgra", 128)
    assert shown(path)[48, 10].tolist() == [200, 0, 0]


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
    """An open video of each kind that needs its own steps to be shown."""
    path = clip
    if kind == "cropped":
        add_aperture(clip, 80, 60, 10, 0)
    elif kind == "tilted":
        set_matrix(clip, 0.866, 0.5, -0.5, 0.866)
    elif kind == "wide_gamut":
        path = retagged(ffmpeg, clip, "colour_primaries=9")
    elif kind == "interlaced":
        ffmpeg(interlaced_pan(), "-c:v libx264", AS_FIELDS, clip)
    elif kind == "transparent":
        path = write_transparent(ffmpeg, tmp_path / "a.webm", "libvpx-vp9 -pix_fmt yuva420p", 64)
    with open_media(str(path)) as media:
        yield media


def test_only_a_video_that_is_shown_anew_is_revised(kind, video):
    assert video.revision() == (FIRST_REVISION if kind == "plain" else AS_VIEWERS_SHOW)


def test_only_a_plain_video_is_given_to_dali(kind, video):
    formats = frozenset({("mov", "h264"), ("matroska", "vp9")})
    abilities = DaliAbilities(formats, frozenset({"yuv420p"}), odd_sizes=False)
    preprocess = Preprocess(32, 32, None, False, "bicubic", (), ())
    has_plan = plan_for_dali(video, [0], preprocess, abilities) is not None
    assert has_plan == (kind == "plain")


def test_a_raster_shows_the_picture(video):
    assert np.array_equal(next(video.rasters([0])).shown(), next(video.pictures([0])))


def test_a_shrunk_picture_is_the_same_picture(video):
    [small] = video.pictures([0], side=30)
    [full] = video.pictures([0])
    small_cells = small.resize((8, 6), Image.Resampling.BOX)
    full_cells = full.resize((8, 6), Image.Resampling.BOX)
    assert mean_difference(small_cells, full_cells) < 5
