"""Datasets as they were downloaded, read into each task's `TaskData`.

`catalogue` finds the standard datasets under `--data`, with a function of `readers` for each task.
`user` reads a user's own. Both are built from the parts in `annotations`.
"""
