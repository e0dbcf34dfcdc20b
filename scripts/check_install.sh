#!/usr/bin/env bash
# Usage: scripts/check_install.sh wheel|sdist|git|no-links [PIP_ARGUMENT...]
#
# Installs the package into a clean environment outside the checkout. Then runs a measured pipeline and the
# command line there, from a folder that holds a user's own actors.py. "git" installs the last commit,
# and "no-links" a clone of it without symbolic links, as Git makes on Windows.
#
# PYTHON is the interpreter to install for. OFFLINE is a command to put before whatever starts Ray.
set -euo pipefail
kind=${1:?give wheel, sdist, git or no-links}
shift
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

if [ "$kind" = git ]; then
  package=git+file://$checkout
elif [ "$kind" = no-links ]; then
  package=$scratch/clone
  git clone --quiet -c core.symlinks=false "$checkout" "$package"
else
  mkdir "$scratch/source"
  cp -a "$checkout"/{pyproject.toml,setup.py,README.md,LICENSE,actors,raydata_stats} "$scratch/source"
  "$checkout/.venv/bin/python" -m build --outdir "$scratch/dist" "$scratch/source" >"$scratch/log" 2>&1 ||
    { cat "$scratch/log"; exit 1; }
  package=$(echo "$scratch"/dist/*."$([ "$kind" = wheel ] && echo whl || echo tar.gz)")
fi
"${PYTHON:-python3}" -m venv "$scratch/env"
"$scratch/env/bin/pip" install "$package" "$@" >"$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }

mkdir "$scratch/project"
cd "$scratch/project"
cat >actors.py <<'END'
def double(x):
    return 2 * x
END
cat >train.py <<'END'
import sys
from importlib import metadata, resources

import actors
import raydata_stats as rs


def make_dataset():
    kept = rs.Dataset.range(101).filter(lambda x: x % 3 == 0)
    return kept.map(actors.double, num_parallel_calls=2).apply(rs.latency_stats("wait"))


if __name__ == "__main__":
    stats = rs.StatsAggregator("check", path="check.json")
    iterator = iter(make_dataset())
    stats.subscribe(iterator)
    assert list(iterator) == list(range(0, 202, 6))
    assert stats.snapshot().histograms["wait"].count == 34
    assert stats.snapshot().scalars["Filter::dropped_elements"] == 67
    stats.flush()
    assert rs.__file__.startswith(sys.prefix), rs.__file__
    assert resources.files("raydata_stats").joinpath("py.typed").is_file()
    assert any(file.name == "LICENSE" for file in metadata.files("raydata_stats"))
    assert "tensorflow" not in sys.modules
END

export RAY_ADDRESS=local PATH=$scratch/env/bin:$PATH
${OFFLINE:-} python train.py
raydata-stats summary check.json | grep dropped_elements
${OFFLINE:-} raydata-stats profile train:make_dataset --seconds 1 | grep 'Map(double)'
echo "The $kind install works on $(python --version)."
