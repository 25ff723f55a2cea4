-- What filters on ranges need. Format 5 had its tables before anything filled them, so the first
-- writer that finds these indexes missing runs this.

CREATE INDEX facts_by_kind ON facts (kind);
CREATE INDEX facts_by_taken ON facts (taken_us);
CREATE INDEX facts_by_duration ON facts (duration_us);
CREATE INDEX facts_by_width ON facts (width);
CREATE INDEX facts_by_height ON facts (height);

INSERT OR IGNORE INTO quantities SELECT key, quantity_code(value), item FROM tags
WHERE quantity_code(value) IS NOT NULL;
