"""The figures, in percent, that Madasu, Bhiwandiwalla and Lal published."""

from reelvec.evals.video.tasks import TASKS

TITLE = "Analyzing Zero-Shot Abilities of Vision-Language Models on Video Understanding Tasks"
_DUAL_ENCODERS = {  # in the order of TASKS
    "alip": (15.7, 30.3, 21.2, 15.3, 33.9, 14.3, 0.1, 7.7, 39.1, 38.5, 0.1, 62.4),
    "clip": (40.5, 63.6, 46.2, 29.9, 44.2, 22.6, 1.5, 6.5, 51.3, 50.5, 5.8, 74.3),
    "openclip": (37.4, 56.4, 38.1, 31.7, 48.2, 22.6, 2.9, 7.7, 41.2, 45.1, 4.2, 73.3),
    "slip": (13.0, 15.2, 19.8, 14.1, 30.3, 17.2, 1.5, 4.1, 37.2, 35.9, 2.0, 61.9),
    "laclip": (39.1, 59.5, 38.8, 32.0, 43.6, 23.3, 0.1, 5.5, 41.6, 46.1, 2.6, 74.4),
}
_CAPTIONERS = {  # B-4, METEOR and CIDEr, on MSR-VTT and on MSVD
    "blip2": ((35.0, 18.0, 19.0), (35.6, 22.2, 27.4)),
    "instructblip": ((26.2, 12.9, 11.8), (27.1, 16.2, 17.8)),
    "ofa": ((18.7, 10.5, 4.8), (17.3, 11.8)),
    "pix2struct": ((23.3, 14.4), (19.3, 15.3)),
}
# The metric of each kind that the paper's tables lead with.
HEADLINES = {
    "recognition": "accuracy",
    "retrieval": "r1",
    "qa": "accuracy_in_vocabulary",
    "choice": "accuracy",
    "caption": "b4",
}


def paper_figures(task: str) -> dict[str, dict[str, float]]:
    """Return fractions by model and metric. A user's own task has none."""
    if task not in TASKS:
        return {}
    place, kind = list(TASKS).index(task), TASKS[task].kind
    names = ("b4", "meteor", "cider") if kind == "caption" else (HEADLINES[kind],)
    percent: dict[str, tuple[float, ...]]
    if kind == "caption":
        percent = {model: both[task == "msvd-caption"] for model, both in _CAPTIONERS.items()}
    else:
        percent = {model: (figures[place],) for model, figures in _DUAL_ENCODERS.items()}
    return {
        model: {name: round(value / 100, 3) for name, value in zip(names, values, strict=False)}
        for model, values in percent.items()
    }
