"""Carries opaque bytes between a head and its devices over Flower. Only this package imports flwr."""

import os
import sys

# Flower reads these when it is imported. Left on, they contact hosts that the user never configured.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"
# The default home lists a hosted service. Inside a stock Flower process the home is the operator's, and in use.
if "flwr" not in sys.modules:
    os.environ.setdefault("FLWR_HOME", os.path.expanduser("~/.cache/hfmarl/flower"))  # noqa: PTH111
