# Sourced by the other scripts: builds virtual environments in the checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# find_python VERSION: print an interpreter of that version from the PATH, pyenv or uv.
find_python() {
    local python
    for python in "python$1" python3 "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python; do
        # A pyenv shim exists even where it cannot run.
        if [[ $("$python" --version 2>/dev/null) == "Python $1."* ]]; then
            "$python" -c 'import sys; print(sys.executable)'
            return
        fi
    done
    if command -v uv >/dev/null; then
        uv python find --system "$1" 2>/dev/null && return
        uv python install "$1" >&2 && uv python find --system "$1" && return
    fi
    echo "error: Python $1 is needed; install it with pyenv or uv, or put python$1 on the PATH" >&2
    return 1
}

# provide FOLDER VERSION PIP_ARGUMENT...: make an environment, unless it is up to date.
provide() {
    local folder=$root/$1 version=$2 python stamp
    shift 2
    if [[ ! -e $folder/bin/pip ]]; then
        python=$(find_python "$version")
        "$python" -m venv "$folder"
    elif [[ $("$folder/bin/python" --version) != "Python $version."* ]]; then
        echo "error: $folder is not a Python $version environment; move it away" >&2
        return 1
    fi
    stamp=$folder/installed-$({ echo "$root" "$@" && cat "$root"/{pyproject.toml,constraints.txt}; } |
        cksum | cut -d ' ' -f 1)
    if [[ ! -e $stamp ]]; then
        echo "Installing into $folder; the first time, this takes a few minutes." >&2
        (cd "$root" && "$folder/bin/python" -m pip install --quiet "$@") >&2
        touch "$stamp"
    fi
}
