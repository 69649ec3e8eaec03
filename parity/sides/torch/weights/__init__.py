"""How the reference's weights correspond to another implementation's."""
