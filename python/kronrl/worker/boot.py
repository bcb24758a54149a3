"""The worker's entry point: receives the other modules' source, and calls `serve_requests`."""

import sys

# Remove the working directory from sys.path, so that its files cannot shadow a library.
sys.path[:] = [entry for entry in sys.path if entry]

import json  # noqa: E402
import types  # noqa: E402

request = json.loads(sys.stdin.buffer.readline())
package = sys.modules["kronrl_worker"] = types.ModuleType("kronrl_worker")
package.__path__ = []
for name, source in request["modules"]:
    module = sys.modules[f"kronrl_worker.{name}"] = types.ModuleType(f"kronrl_worker.{name}")
    module.__package__ = "kronrl_worker"
    exec(compile(source, f"<kronrl {name}>", "exec"), module.__dict__)
    if name == "channel":
        channel = module.Channel()
        sys.excepthook = channel.report_exception
        # Import the simulator library first, so that an error names it and not its dependencies.
        __import__({"gym": "gymnasium", "ale": "ale_py"}.get(request["source"], "envpool"))
        channel.send(b"H")
sys.modules["kronrl_worker.serve"].serve_requests(channel, request)
