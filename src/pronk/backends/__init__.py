"""Back ends turn a decoder into a Runner."""
