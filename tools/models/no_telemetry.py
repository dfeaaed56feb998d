"""Importing this opts the process and its children out of OpenVINO's and NNCF's telemetry.

Both send events unless the user has declined, and `import openvino` sends the first, so this must come before it. The
user's own answer, in ~/intel/openvino_telemetry, is neither needed nor changed.
"""

import os
import sys

if early := {"nncf", "openvino"} & sys.modules.keys():
    raise ImportError(f"import no_telemetry before {' and '.join(sorted(early))}")

# Older releases of openvino-telemetry do not know the first variable, but are silent in what they take for CI.
os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", CI="true", NNCF_CI="1", HF_HUB_DISABLE_TELEMETRY="1")
