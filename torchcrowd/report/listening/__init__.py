"""The page on which people listen and answer, with its template, style and scripts."""
