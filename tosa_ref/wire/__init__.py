"""The file format. Only this package knows how the versions differ on the wire."""
