"""Compiles regular expressions: `syntax` parses one, and `automaton` builds its DFA."""
