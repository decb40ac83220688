"""Sheets of ratings in any layout, and what their cells mean."""
