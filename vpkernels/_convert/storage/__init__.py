"""What a converted model stores (docs/api.md, "Stored formats")."""
