"""What the specification allows: profiles, extensions, levels and the verifier."""
