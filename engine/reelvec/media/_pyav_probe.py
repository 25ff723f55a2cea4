"""Decide whether DALI would read a video rightly, and if so, tell it how."""

from collections.abc import Sequence

import numpy as np
from av import VideoFrame

from reelvec.media._pyav import Video
from reelvec.media._pyav_packets import PacketTable
from reelvec.media._pyav_picture import HDR_CURVES
from reelvec.media.decode_plan import plan_runs
from reelvec.media.preprocess import Preprocess
from reelvec.media.route import Abilities, Leg, Route

_LEG_FRAMES = 64
_LEG_PIXELS = 1 << 26  # DALI holds all the frames of a call at their full size
_BT709 = 1
_MATRICES = (_BT709, 2, 5, 6)  # then unspecified, and BT.601's two names


def find_route(
    video: Video, times_us: Sequence[int], preprocess: Preprocess, able: Abilities
) -> Route | None:
    """Return None for a file that is better left to PyAV."""
    stream, table = video.stream, video.table
    kind = video.track.demuxer, stream.codec_context.codec.canonical_name
    alone = len(stream.container.streams.video) == 1  # DALI might choose another
    # A header that counts more frames than there are packets has blank ones, which DALI counts.
    if kind not in able.formats or not alone or stream.frames not in (0, len(table.stamps)):
        return None
    if not _counts_plainly(table) or video.track.has_separate_alpha:
        return None

    indices = np.searchsorted(table.timeline.times_us, times_us).tolist()
    step = max(1, min(_LEG_FRAMES, _LEG_PIXELS // max(stream.width * stream.height, 1)))
    firsts = indices[::step]
    # Size and colour change only at keyframes, so those of the wanted frames speak for them all.
    runs = plan_runs(table.stamps, table.keyframes, table.shown[indices].tolist())
    keys = np.searchsorted(table.stamps[table.shown], table.stamps[[run.first for run in runs]])
    looked_at = sorted({*keys.tolist(), *firsts})
    stored_size, checks, kinds = (stream.width, stream.height), [], set()
    for index, frame in zip(looked_at, video.frames(table.shown[looked_at].tolist()), strict=True):
        kinds.add((frame.colorspace, frame.color_range))
        if len(kinds) > 1 or (frame.width, frame.height) != stored_size or not _fits(frame, able):
            return None
        if video.is_interlaced or not video.painter.has_look(frame):
            return None
        look = video.painter.look(frame, frame.colorspace == _BT709)
        if index in firsts:
            checks.append(preprocess.apply(video.painter.paint(frame)))
    legs = [
        Leg(list(times_us[start : start + step]), indices[start : start + step], check)
        for start, check in zip(range(0, len(indices), step), checks, strict=True)
    ]
    return Route(kind, look, legs)


def _counts_plainly(table: PacketTable) -> bool:
    """DALI finds a frame by counting from a keyframe, which edit lists and open GOPs upset."""
    if not table.plannable or len(table.shown) != len(table.stamps):
        return False
    places = np.argsort(table.shown)  # display index by packet number
    keys = table.keyframes
    return len(keys) > 0 and keys[0] == 0 and np.array_equal(places[keys], keys)


def _fits(frame: VideoFrame, able: Abilities) -> bool:
    return (
        frame.format.name in able.pixel_formats
        and frame.colorspace in _MATRICES
        and frame.color_trc not in HDR_CURVES
        and (able.odd_sizes or not (frame.width % 2 or frame.height % 2))
    )
