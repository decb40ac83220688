"""Finding, grouping, labelling and scoring the sounds in whole recordings."""
