"""The printed text on a page, the property that it belongs to, and what it bears out.

Each module builds on those before it:

- `engine` reads a page's `lines`, from a PDF's own text or by OCR, and finds its tables' `frames`.
- `cells` regroups the lines, `grid` gives rows and columns, and `headers` says what a column holds.
- `layout` pairs labels with values; `phrases` does so inside one line.
- `terms` gives a label's meaning, and `labels` says how well that fits a property.
- `figures` and `values` cut a property's values out of a text.
- `reading` puts these together as statements about the product.

Two things use that one reading: `reader` reports the best statements as claims, and `evidence`
checks a model's claims against them.
"""
