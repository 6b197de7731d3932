"""What a file, a program or a target holds: figures, differences and the report page."""
