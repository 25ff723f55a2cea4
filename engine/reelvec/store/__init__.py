"""The store: one SQLite database of all that has been embedded. All its SQL is in this package.

A *content* is a file's bytes, known by their SHA-256, which is called its *digest*. A content has
*frames*: raw vectors, each made under a *recipe* (the model, its preprocessing and the preset).
A *sampling* cuts a content into *windows*, and pools the frames of each into one unit vector. A
file's windows are its *scenes*; an imported item's are whatever spans its vectors came with.
An *item* is a path, a URL or an id. It is *in the results* while it points to a sampling,
and a search then finds that sampling's windows.

| Module | What it holds |
|---|---|
| `database`, `records` | connections and formats; the rows, as Python values |
| `reader`, `writer` | a snapshot to read; the one connection that may write |
| `kept_snapshot` | a reader that stays open between searches |
| `frames` | the frame cache's view of a store |
| `scenes` | where one scene ends and the next starts |
| `filters`, `conditions`, `criteria`, `clauses` | which items a search or a listing may return |
| `quantities`, `facts` | numbers and dates in metadata; what a file says of itself |
| `uploads` | items that were added by id, and their thumbnails |
| `history`, `following`, `removals` | how metadata and removals follow a file that moves |
| `merging`, `parquet`, `integrity` | merge; export and import; verify, repair and compact |

docs/store.md describes the tables.
"""
