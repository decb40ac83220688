"""The DTW recurrence: defined in `reference`, accelerated in `cpu` and `cuda`, chosen by device in
`dispatch`.
"""
