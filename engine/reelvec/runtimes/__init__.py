"""Running a model: turning frames and texts into vectors, and frames into captions.

`encoder.Encoder` is the way in. It owns a loaded model, and asks `selection` which backend should
run it. `selection` trusts a fast backend only if it has passed a trial (`trials`), whose verdict is
kept (`verdicts`). Each backend is a `base.Runtime`, in a module that is named for its library, and
no library is imported before it is used.
"""
