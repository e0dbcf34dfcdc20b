"""Runs cluster.yaml's file mounts and set-up commands as `ray up` would, in the empty folder that is given.

It stands for a node's home, and afterwards has the node's programs in env/bin. Ray is not started.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

checkout = Path(__file__).parents[1]
config = yaml.safe_load((checkout / "cluster.yaml").read_text())
home = Path(sys.argv[1]).resolve()
home.mkdir(exist_ok=True)
(home / ".bashrc").touch()

for remote, local in config["file_mounts"].items():
    source, copy = checkout / local, home / remote.removeprefix("~/")
    copy.parent.mkdir(exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, copy, symlinks=True, dirs_exist_ok=True)
    else:
        shutil.copy(source, copy)

for command in (*config["setup_commands"], *config["head_setup_commands"], "raydata-stats --help"):
    print(f"$ {command}", flush=True)
    shell = ["bash", "-c", f"source ~/.bashrc; {command}"]
    subprocess.run(shell, cwd=home, env=os.environ | {"HOME": str(home)}, check=True)
