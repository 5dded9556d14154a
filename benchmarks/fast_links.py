"""Times steps in the setting of the DecentLaM paper: 100 MB of parameters on fast links.

Compute sleeps, as a host does while its GPU works. This is step_time.py with other defaults.
"""

import math

import step_time
import testbed

CONTENDERS = "compute alone exchange ddp decent-dp average-gradients decentlam with-combine"

if __name__ == "__main__":
    parser = step_time.parser_for("fast_links", __doc__)
    parser.set_defaults(
        model=["100-mb-asleep"], batch=[180], contenders=CONTENDERS.split(), steps=4, tune_once=True
    )
    if testbed.can_shape():
        # UCX is the layer that pip's MPICH takes by itself.
        parser.set_defaults(mbit=[10_000, 25_000, math.inf], layer="ucx")
    step_time.main(parser)
