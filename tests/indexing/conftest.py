from support.stores import module_engine, warm_engine  # noqa: F401
