"""The measurements of `reelvec bench gpu`. By default they need no network, model or video."""
