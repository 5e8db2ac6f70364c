"""Labels that come in tables and lists, and not as class folders."""
