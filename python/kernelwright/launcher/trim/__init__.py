"""Remove from preprocessed text the library declarations that nothing in it can reach.

Trimming runs after the real preprocessor has seen the real headers, so macros, token pasting and
`__has_include` are already settled. It goes by names and brackets alone, and keeps in doubt.

1. `splitting` cuts the libraries' text into pieces, with `lexing` and `statements`, and
   remembers them. `declaration` says what each piece declares.
2. `symbol_table` indexes the pieces, and finds those that may run though nothing names them.
3. `reach` finds the pieces to keep, by the rules of `lookup`.
4. `remnant` makes a kept piece smaller: by its unnamed methods, and by the `bodies` that a device
   pass doesn't need or that are not `likely` to be used.

`trimmer` runs these steps and puts the text together again. It steps aside if `interference` finds
that the project reaches into the libraries' code.
"""
