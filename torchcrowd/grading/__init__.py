"""Features, selection and a model as one fitted object."""
