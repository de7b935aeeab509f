"""From --data_path to rows of tokens.

`sources` finds the tables, and `files` reads their rows. `layout` makes a `Conversation` of each row, `format` makes
text of that, and `tokenizing` makes tokens of the text. `rows` runs these steps, and then splits and blends the result.
"""
