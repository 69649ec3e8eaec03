"""Sides and tensors from elsewhere: users' files, recorded bundles and other environments."""
