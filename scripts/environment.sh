# Sourced by the other scripts. `install EXTRAS` puts Gemel into .venv, and changes no other Python on the machine.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

say() { printf '%s\n' "$*" >&2; }
fail() { say "error: $*"; exit 1; }

# A pyenv shim is on the PATH even when its version is inactive, so each candidate is run rather than trusted.
find_python() {
    local python
    for python in ${PYTHON:-} python3.12 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python3 python3.1{3..9}; do
        if "$python" -c 'import sys; assert sys.version_info >= (3, 12); print(sys.executable)' 2>/dev/null; then
            return
        fi
    done
    return 1
}

has_uv() { command uv --version >/dev/null 2>&1; }

uv() {
    if [[ -x $venv/bin/uv ]]; then "$venv/bin/uv" "$@"; else command uv "$@"; fi
}

create_environment() {
    local python
    if has_uv; then
        # If there is no such Python, uv tries to download one.
        python=$(find_python) || python=3.12
        command uv venv --quiet --clear --python "$python" "$venv" && return
    elif python=$(find_python); then
        "$python" -m venv --clear --without-pip "$venv" && return
    fi
    fail "Gemel needs Python 3.12 or later. Install one, or name yours with PYTHON=/path/to/python."
}

install_uv() {
    "$venv/bin/python" -m ensurepip >/dev/null ||
        fail "this Python has no pip. Install uv, or its venv package (python3-venv on Debian and Ubuntu)."
    "$venv/bin/python" -m pip install --quiet uv || fail "could not install uv. Is the package index reachable?"
}

install() {
    local extras=$1 stamp=$venv/installed-$1 wanted
    wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" - <<<"$root" | cksum)
    [[ -x $venv/bin/python ]] || create_environment
    [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && return

    say "Installing gemel[$extras] into $venv. This happens once."
    [[ -x $venv/bin/uv ]] || has_uv || install_uv
    (cd "$root" && uv pip install --python "$venv" --constraints constraints.txt --editable ".[$extras]") ||
        fail "could not install gemel[$extras]; the reason is above."
    echo "$wanted" >"$stamp"
}

# The extra with the build of JAX that suits this machine. CUDA 13 needs driver 580.
jax_extra() {
    local driver
    driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null) || driver=
    if [[ ! $driver =~ ^[0-9]+ ]]; then
        echo jax
    elif ((BASH_REMATCH[0] >= 580)); then
        echo jax-cuda
    else
        echo jax-cuda12
    fi
}
