"""A caption for each file."""

from collections.abc import Iterable, Sequence
from contextlib import closing

from reelvec.captioners.captioner import Captioner
from reelvec.media.files import list_media
from reelvec.media.order import Order
from reelvec.media.sampling import Sampling, Window
from reelvec.pipeline import Job, Pipeline
from reelvec.progress import Progress
from reelvec.results import Caption, Captions, Failure, Interrupted


def caption_files(
    paths: Iterable[str], captioner: Captioner, frames: int, progress: Progress
) -> Captions:
    """Captions follow the order of `paths`."""
    listing, whole = list_media(paths), True
    files, orders = list(listing.files.items()), [Order((Sampling(frames),), None)]
    written: dict[str, str] = {}
    try:
        with (
            closing(Pipeline([])) as pipeline,
            progress.stage("Captioning", len(files), "files") as advance,
        ):
            for start in range(0, len(files), captioner.batch_size):
                jobs = [Job(*file) for file in files[start : start + captioner.batch_size]]
                list(pipeline.run(jobs, lambda *_: orders))
                listing.failed += [Failure(job.path, job.error.reason) for job in jobs if job.error]
                good = [(job, job.windows[0][0]) for job in jobs if job.windows and not job.error]
                captions = write_captions(captioner, good)
                written.update(zip((job.path for job, _ in good), captions, strict=True))
                advance(len(jobs))
    except KeyboardInterrupt:
        whole = False
    done = [Caption(path, written[path]) for path in listing.order if path in written]
    if not whole:
        raise Interrupted(Captions(done, sorted(listing.failed)))
    return Captions(done, sorted(listing.failed))


def write_captions(captioner: Captioner, videos: Sequence[tuple[Job, Window]]) -> list[str]:
    """The windows must have equally many frames."""
    frames = [[job.pictures[time] for time in window.times_us] for job, window in videos]
    return captioner.write(frames) if frames else []
