"""What a model is: its description, its one decoder, and the two seams that back ends fill."""
