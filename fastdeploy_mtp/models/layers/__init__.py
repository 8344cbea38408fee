"""The parts that decoder layers are made of.

Each part is a pair. Its spec holds the sizes and settings that a family file chooses, and needs no
weights. The spec's build() loads the weights and returns the object that issues the ops.
"""
