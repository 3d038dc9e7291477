"""Corpora. Each step is built once and cached. Only BPE's encoder needs numba.

reading.py     files to text, with sources.py, files.py, tables.py and lists.py
file_choice.py which files those are, with folders.py
split.py       text to a training part, a validation slice and a held-out part, with near_copies.py
corpus.py      text to tokens, with tokenizers.py and vocabulary.py
overlap.py     the passages that a text repeats, or shares with another
records.py     what a checkpoint or a sample (samples.py) was trained on or drawn from
inspection.py  what `agpt inspect` shows
"""
