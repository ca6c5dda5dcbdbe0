"""The pictures of `rbstorage inspect`.

A *card* shows one row: a caption, and a *tile* for each of its frames. The sheet is a grid of
cards, and the animation shows one card after another. Rows are decoded one at a time, so memory
does not grow with their number.
"""
