"""What a child process finds on its inherited path. It gives way to the alias."""

import sys

from te_norms.alias import alias_transformer_engine

del sys.modules[__name__]
alias_transformer_engine()
