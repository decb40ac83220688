from .corpus import Runtime as Runtime
from .corpus import read_corpus as read_corpus
from .discovery import discover_corpus as discover_corpus
from .search import search_corpus as search_corpus
