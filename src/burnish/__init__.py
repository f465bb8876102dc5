"""Post-train language models from one recipe."""

from burnish.compat import aliases
from burnish.system.hub_kernels import keep_bitsandbytes_off_the_hub

# Here, so that both come first in every process: a command, a rank, a check, or a user's own program.
aliases.install()
keep_bitsandbytes_off_the_hub()
