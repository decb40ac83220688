"""Tables of ratings to `Ratings`: their layout, and the spelling of their labels."""
