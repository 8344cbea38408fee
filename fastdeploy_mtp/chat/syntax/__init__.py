"""The parts from which tool-call and reasoning formats are declared.

Each part can read its text from a stream and write the grammar for it, so the two cannot disagree.
"""
