"""`reelvec bench peers`: reelvec against other decoders, runtimes and tools."""
