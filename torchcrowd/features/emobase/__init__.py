"""The 988 functionals of the emobase configuration of openSMILE."""
