"""Models as users hold them: loading, building, repair, roles and adapters."""
