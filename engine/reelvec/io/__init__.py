"""Reading and writing every file that is not a video, an image, a model or a store.

| Module | What it holds |
|---|---|
| `reading` | checks of a caller's paths and texts; text and JSON Lines files |
| `cells` | tests for what is not data in a table or a list |
| `tables` | CSV and xlsx files |
| `lists` | plain lists of names, and label files |
| `writing` | atomic writes, vector files and HTML templates |
| `cache` | the cache of results that cost time or money |
"""
