"""Search over a store's windows: `searcher` asks an `exact` and an `approximate` index."""
