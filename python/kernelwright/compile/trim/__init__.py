"""Remove from preprocessed text the library declarations that nothing in it can reach.

Trimming runs after the real preprocessor has seen the real headers, so macros, token pasting and
`__has_include` are already settled. `lexing` and `splitting` cut library text into declarations,
`declaration` says what each one declares, `reach` finds the live ones, and `trimmer` writes them.
"""
