"""Weight formats: how each is laid out, decoded and encoded."""
