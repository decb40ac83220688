"""The page on which people listen and answer: its sounds, its questions, and the template, style
and scripts.
"""
