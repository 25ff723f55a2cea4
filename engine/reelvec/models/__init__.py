"""Finding, loading and describing models.

An embedding model is a dual encoder: an image tower and a text tower whose vectors share a space.
`names` works out where a name's files are, and `loading` reads them into the torch modules of
`towers`. `model.Model` ties these together, and caches the `card` that lets later runs start
without torch. `exported` reads a folder from `reelvec export`, which never needs torch. `vlm` loads
the models that write text about images.

Only `loading`, `towers`, `vlm` and the two libraries' loaders import torch.
"""
