"""Post-train language models from one recipe."""

from burnish.system.hub_kernels import keep_bitsandbytes_off_the_hub

# Here, so that it comes first in every process: a command, a rank, a check, or a user's own program.
keep_bitsandbytes_off_the_hub()
