"""Stands in for gcloud. The one worker is the folder $FAKE_TPU, where `ssh` really runs a shell."""

import json
import os
import subprocess
import sys
from pathlib import Path

home, words = Path(os.environ["FAKE_TPU"]), sys.argv[1:]
state = home / "state"
with open(home / "calls", "a") as calls:
    print(json.dumps(words), file=calls)
assert words[:2] == ["compute", "tpus"] and "--zone=us-west4-a" in words
if words[3] == "list":
    if (home / "outage").exists():
        (home / "outage").unlink()
        sys.exit("ERROR: the service is unavailable")
    print(state.read_text() if state.exists() else "")
elif words[3] == "create":
    assert not state.exists()
    state.write_text("ACTIVE")
elif words[3] == "delete":
    state.unlink()
elif words[3] == "scp":
    if "--worker=all" in words:
        sys.exit("ERROR: SSH Key is not present in the SSH agent.")
    (home / "cil_jax.tar.gz").write_bytes(Path(words[4]).read_bytes())
else:
    (command,) = [
        word.removeprefix("--command=") for word in words if word.startswith("--command=")
    ]
    path = f"{home}/worker_bin:{os.environ['PATH']}"
    if (home / "peers").exists():  # What other workers answer.
        print(json.loads((home / "peers").read_text()).get(command.split()[0], ""), flush=True)
    sys.exit(
        subprocess.run(["sh", "-c", command], cwd=home, env=os.environ | {"PATH": path}).returncode
    )
