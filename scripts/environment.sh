# Sourced by start.sh and test.sh, with $root set to the checkout, and $with_tests empty or not. Brings .venv
# and the native kernels up to date, and sets $python. It writes to stderr alone, and runs on macOS's bash 3.2.
#
# A stamp holds a checksum of a step's inputs and is written only once the step has succeeded, so an
# interrupted step runs again.

python="$root/.venv/bin/python"
source "$root/scripts/packages.sh"

warn() {
    echo "halfbyte: warning: $*" >&2
}

fail() {
    echo "halfbyte: error: $*" >&2
    exit 1
}

logged() {
    echo "+ $*" >>.venv/install.log
    "$@" >>.venv/install.log 2>&1
}

fail_with_log() {
    cat .venv/install.log
    fail "$1, as the log above says; the next run tries again"
}

stamp() {
    cat ".venv/$1.stamp" 2>/dev/null || true
}

is_recent_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then
        is_recent_python "$PYTHON" || fail "PYTHON=$PYTHON is not Python 3.11 or newer; name one that is"
        echo "$PYTHON"
        return
    fi
    local candidate
    for candidate in python3 python3.14 python3.13 python3.12 python3.11 python; do
        if is_recent_python "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    fail "Python 3.11 or newer is needed, and python3 is $(python3 --version 2>/dev/null || echo missing);" \
        "install it, or name it with PYTHON=/path/to/python"
}

create_venv() {
    local base
    base="$(find_python)" || exit 1
    echo "Creating $root/.venv"
    "$base" -m venv --clear .venv ||
        fail "$base could not create .venv; on Debian and Ubuntu, install python3-venv"
}

native_is_built() {
    set -- kernels/cpu/_native*.so
    [ -e "$1" ]
}

native_inputs() {
    { cksum setup.py; find kernels/cpu/csrc -type f -exec cksum {} +; } | sort | cksum
}

# Starts the build beside the install, and sets $builder.
start_native_build() {
    echo "Building the native CPU kernels"
    # A binary of older sources must not outlive a build that fails.
    rm -rf .venv/native.stamp build/native kernels/cpu/_native*.so
    "$python" setup.py -q build_ext --inplace --build-lib build/native --build-temp build/native \
        >.venv/native.log 2>&1 &
    builder=$!
    trap 'kill "$builder" 2>/dev/null || true' EXIT # a job in the background does not hear Ctrl-C
}

finish_native_build() {
    local status=0 problem="the native CPU kernels did not build, as the log above says; they need g++ or clang++"
    wait "$builder" || status=$?
    trap - EXIT
    if [ "$status" = 0 ] && native_is_built; then
        echo "$1" >.venv/native.stamp
        return
    fi
    cat .venv/native.log
    [ "$status" = 0 ] || fail "$problem"
    warn "$problem" # setup.py lets that pass, unless HALFBYTE_REQUIRE_NATIVE is set
}

# The path counts because the editable install points at it.
package_inputs() {
    { pwd -P; echo "$1"; installed torch; cat requirements.txt pyproject.toml; } | cksum
}

refresh() {
    local build native must_install=
    is_recent_python "$python" || create_venv
    # A driver that is gone may be back tomorrow, so what was installed for it stays.
    build="$(driver_build)"
    build="${build:-$(stamp build)}"
    build="${build:-cpu}"
    native="$(native_inputs)"
    builder=
    adopt_unstamped_torch

    # The tests' packages include the server's, so test.sh writes both stamps.
    if [ "$(stamp "packages${with_tests:+-test}")" != "$(package_inputs "$build")" ]; then
        must_install=1
        rm -f .venv/packages*.stamp .venv/install.log
        "$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip >/dev/null 2>&1 || create_venv
        echo "Setting up; the details go to $root/.venv/install.log"
        pip_install "$(grep '^setuptools' requirements.txt)" || fail_with_log "installing setuptools failed"
    fi
    if [ "$(stamp native)" != "$native" ] || ! native_is_built; then
        start_native_build
    fi
    if [ -n "$must_install" ]; then
        install_torch "$build"
        install_project "$build"
        byte_compile
        echo "$build" >.venv/build.stamp
        package_inputs "$build" >.venv/packages.stamp
        [ -z "$with_tests" ] || cp .venv/packages.stamp .venv/packages-test.stamp
    fi
    [ -z "$builder" ] || finish_native_build "$native"
}

cd "$root"
refresh >&2
cd "$OLDPWD"
