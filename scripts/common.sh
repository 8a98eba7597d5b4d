# shellcheck shell=bash
# Sourced by the other scripts: makes the environments and fetches the programs that they need.
set -euo pipefail
top=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck disable=SC2034  # the scripts that source this use it
version=$(sed -n 's/^__version__ = "\(.*\)"/\1/p' "$top/deviceplugin/__init__.py")

# debian_packages NAME...: install those that are missing.
debian_packages() {
    dpkg -s "$@" &> /dev/null && return
    local sudo=; [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq >&2
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "$@" >&2
}

# environment NAME PIP_ARGUMENT...: set $venv to .venv/NAME, installing when setup.cfg has changed.
environment() {
    venv=$top/.venv/$1; shift
    local wanted; wanted=$(echo "$@" | cat - "$top/setup.cfg" | cksum)
    [ "$(cat "$venv/installed" 2> /dev/null)" = "$wanted" ] && return
    echo "Setting up $venv" >&2
    python3 -c 'import ensurepip' 2> /dev/null || debian_packages python3-venv
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed")'
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet "$@" >&2
    echo "$wanted" > "$venv/installed"
}

# helm_tool: put helm on the PATH, fetching it if it is missing.
helm_tool() {
    local home=$top/.venv/tools/helm
    PATH=$PATH:$home/bin
    ! command -v helm > /dev/null || return 0
    command -v micromamba > /dev/null || { echo "Install helm, or micromamba to fetch it" >&2; return 1; }
    micromamba create -qy -p "$home" -c conda-forge kubernetes-helm >&2
}

# chart_tools: the same for helm and promtool.
chart_tools() {
    helm_tool
    local tools=$top/.venv/tools
    PATH=$PATH:$tools/prometheus/usr/bin
    mkdir -p "$tools"
    if ! command -v promtool > /dev/null; then  # only unpacked: installing would start a server
        [ "$(id -u)" != 0 ] || apt-get update -qq >&2
        (cd "$tools" && apt-get download -qq prometheus && dpkg -x prometheus_*.deb prometheus) >&2
    fi
}

# lint_tools: put actionlint and shellcheck on the PATH, fetching them if they are missing.
lint_tools() {
    local home=$top/.venv/tools/lint
    PATH=$PATH:$home/bin
    ! { command -v actionlint && command -v shellcheck; } > /dev/null || return 0
    command -v micromamba > /dev/null || { echo "Install actionlint and shellcheck, or micromamba to fetch them" >&2; return 1; }
    micromamba create -qy -p "$home" -c conda-forge actionlint shellcheck >&2
}

# cluster_tools: put etcd, kube-apiserver and kubectl on the PATH, in the lab's version.
cluster_tools() {
    local kubernetes; kubernetes=$(sed -n 's/^KUBERNETES = "\(.*\)"/\1/p' "$top/lab/build.py")
    local home=$top/.venv/tools/kubernetes
    PATH=$home/bin:$PATH
    [ ! -e "$home/bin/kube-apiserver" ] || return 0
    command -v micromamba > /dev/null || { echo "Install micromamba, to fetch kube-apiserver" >&2; return 1; }
    micromamba create -qy -p "$home" -c conda-forge etcd kubernetes-{server,client}="$kubernetes" >&2
}
