"""Vector indexes over a store's windows, and the queries that use them."""
