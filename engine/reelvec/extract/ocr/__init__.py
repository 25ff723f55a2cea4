"""The printed text on a page, the property that it belongs to, and what it bears out.

Each module builds on those before it:

- `engine` reads a page's `lines`, from a PDF's own text or by OCR, and finds its tables' `frames`.
- `figures` finds the numbers in a text, each with its unit, bound or range.
- `terms` gives a label's meaning, and `labels` says how well that fits a property.
- `cells` regroups the lines, and `grid` finds each cell's neighbours.
- `layout` pairs labels with values: in `rows`, `columns`, `phrases`, or under a table's `headers`.
- `values` cuts a property's values out of a pair's text.
- `reading` puts these together as statements about the product.

Two things use that one reading: `reader` reports the best statements as claims, and some
`unlabelled` values. `evidence` checks a model's claims, with `sighting` to find them in a text.
"""
