"""The measurements of `reelvec bench gpu`. They need no network, model or video."""
