"""A language-model inference engine, in Python down to the vector instructions."""
