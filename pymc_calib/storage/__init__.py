"""Format versions, atomic writes and a result's metadata."""
