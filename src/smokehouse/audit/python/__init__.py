"""What importing a module would do, told from the text of the stack's Python.

`source` reads one file, `modules` finds files, `conditions` decides an `if`, `steps` lists what a
module does as it loads, `loading` follows those steps, and `names` says what a module lacks.
Where the text cannot tell, each of them takes the side that raises no alarm.
"""
