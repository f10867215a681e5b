#!/usr/bin/env bash
# Installs the project as a user would, from a wheel and from a git URL, and trains outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# A repository of the working tree as it is now, without what git ignores.
git init --quiet --bare "$work/mex-torch.git"
snapshot=(git -C "$checkout" --git-dir "$work/mex-torch.git" --work-tree "$checkout")
"${snapshot[@]}" add --all
"${snapshot[@]}" -c user.name=check -c user.email=check@localhost -c commit.gpgsign=false commit --quiet -m snapshot
git clone --quiet "$work/mex-torch.git" "$work/source"

"${PYTHON:-python3}" -m venv "$work/venv"
export PATH="$work/venv/bin:$PATH"
unset PYTHONPATH
pip wheel --quiet --no-deps --wheel-dir "$work/dist" "$work/source"
python - "$work"/dist/*.whl <<'PYTHON'
import sys, zipfile
shipped = {name.split("/")[0] for name in zipfile.ZipFile(sys.argv[1]).namelist() if ".dist-info/" not in name}
assert shipped == {"mex_torch"}, shipped
PYTHON

# A user's project, with packages named as this checkout's top-level folders are.
mkdir -p "$work/project/envs" "$work/project/agents"
cd "$work/project"
echo 'import agents' > envs/__init__.py
echo 'print("my own agents")' > agents/__init__.py
cp "$checkout/envs/corridor.py" envs/mine.py

train_and_evaluate() {
    mex-torch train --env envs.mine:Corridor-v0 --steps 300 --run-dir "$1" | tee output.txt
    grep --quiet "my own agents" output.txt
    mex-torch train --resume "$1" --steps 400
    mex-torch eval "$1" --best
    mex-torch sweep --env envs.mine:Corridor-v0 --steps 220 --out "$1-sweep"
    mex-torch report "$1-sweep"
}

pip install --quiet --no-compile --constraint "$checkout/constraints.txt" "$work"/dist/*.whl
train_and_evaluate from-wheel

pip uninstall --quiet --yes mex-torch
pip install --quiet --constraint "$checkout/constraints.txt" "git+file://$work/mex-torch.git"
train_and_evaluate from-git
