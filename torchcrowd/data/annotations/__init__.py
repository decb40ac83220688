"""Reading and writing the files of Praat, ELAN, Audacity, Raven and ZeroSpeech."""
