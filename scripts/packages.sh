# Part of environment.sh: chooses and installs the Python packages that suit this machine.
#
# A build is PyTorch's name for one: cpu, cu126, cu129 or cu130.

TORCH_INDEX=https://download.pytorch.org/whl

# Prints the build that the first card and its driver can run, or nothing if there is none.
driver_build() {
    command -v nvidia-smi >/dev/null || return 0
    local answer pattern='^([0-9]+)[0-9.]*, ([0-9]+)\.([0-9])'
    answer="$(timeout 20 nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>&1)" || true
    if ! [[ $answer =~ $pattern ]] || [ "${BASH_REMATCH[1]}" -lt 525 ]; then
        warn "found no working NVIDIA driver of version 525 or newer; nvidia-smi says: ${answer:-nothing}"
        return
    fi
    local driver="${BASH_REMATCH[1]}" capability="${BASH_REMATCH[2]}${BASH_REMATCH[3]}"
    if [ "$driver" -ge 580 ] && [ "$capability" -ge 75 ]; then
        echo cu130
    elif [ "$capability" -ge 100 ]; then
        echo cu129 # CUDA 12.6 is older than Blackwell
    else
        echo cu126
    fi
}

# Byte-compiling every module takes longer than the install, and a launch imports few of them.
pip_install() {
    logged "$python" -m pip install --no-compile "$@"
}

# Python keeps what it compiles as it imports, unless PYTHONDONTWRITEBYTECODE is set. Then every launch would
# compile anew, so it is done here: all modules for the tests, and for the server those that it starts with.
byte_compile() {
    [ -n "${PYTHONDONTWRITEBYTECODE:-}" ] || return 0
    echo "Byte-compiling, since PYTHONDONTWRITEBYTECODE is set"
    if [ -n "$with_tests" ]; then
        logged "$python" -m compileall -qq -j0 .venv/lib/python*/site-packages
    else
        PYTHONDONTWRITEBYTECODE= logged "$python" -P -c 'import gradio, torch; from transformers import AutoTokenizer'
    fi || true # some packages ship files for a newer Python, and only speed is at stake
}

# Prints the packages in .venv whose names match any of the patterns, as NAME-VERSION.
installed() {
    local pattern path
    for pattern in "$@"; do
        for path in .venv/lib/python*/site-packages/$pattern-*.dist-info; do
            [ ! -e "$path" ] || basename "$path" .dist-info
        done
    done
}

# The packages for CUDA 12 and 13 write over each other's files. The next install restores those it needs.
remove_cuda_packages() {
    local names
    names="$(installed 'cupy*' 'cuda*' 'nvidia*' | cut -d- -f1)"
    [ -z "$names" ] || logged "$python" -m pip uninstall -y $names || fail_with_log "removing CUDA packages failed"
}

user_chose_index() {
    "$python" -m pip config list | grep -E '\.(index-url|no-index)=' >/dev/null
}

# Takes the build from where pip is set to look, or else from PyTorch's index, or else takes any build.
fetch_torch() {
    local pin="$1" build="$2" exact="$1+$2"
    [ "$build" != cu130 ] || exact="${pin/==/===}" # PyPI's own, which has no label
    if [ "$(uname -s)" = Linux ]; then
        pip_install --no-deps "$exact" && return
        user_chose_index || { pip_install --no-deps --retries 1 --index-url "$TORCH_INDEX/$build" "$pin+$build" && return; }
        echo "pip cannot get that build. Keeping any that is installed, or else taking its default of several GB"
    fi
    pip_install --no-deps "$pin"
}

# The first release kept no stamp of torch. It installed PyPI's, for CUDA 13; any other is the user's.
adopt_unstamped_torch() {
    [ -e .venv/packages.stamp ] && [ ! -e .venv/build.stamp ] || return 0
    local found
    found="$("$python" scripts/torch_build.py)"
    [ "${found##* }" != 13 ] || printf '%s\n' "$found" "torch==${found%%[ +]*} cu130" >.venv/torch.stamp
}

# Installs torch, or replaces one that it installed for another build. The user's own is left alone.
install_torch() {
    local build="$1" pin found ours ours_for
    pin="$(grep '^torch==' requirements.txt)" || fail "requirements.txt has no line torch==VERSION"
    found="$("$python" scripts/torch_build.py)"
    ours="$(stamp torch | sed -n 1p)" ours_for="$(stamp torch | sed -n 2p)"
    if [ -z "$found" ] || { [ "$found" = "$ours" ] && [ "$ours_for" != "$pin $build" ]; }; then
        echo "Installing torch ${pin#*==} ($build)"
        fetch_torch "$pin" "$build" || fail_with_log "installing torch failed"
        printf '%s\n' "$("$python" scripts/torch_build.py)" "$pin $build" >.venv/torch.stamp
        [ "$(stamp torch | sed -n 1p)" = "$found" ] || remove_cuda_packages
    fi
}

# Installs the checkout, with CuPy if there is a GPU or $with_tests is set: the tests compile for every card.
install_project() {
    local build="$1" version cuda extras="${with_tests:+test}"
    read -r version cuda <<<"$("$python" scripts/torch_build.py)"
    if [ "$build" != cpu ] && { [ -z "$cuda" ] || [ "$cuda" -gt "${build:2:2}" ]; }; then
        warn "torch $version cannot use this GPU. To put that right, run" \
            "'$python' -m pip install --force-reinstall --no-deps torch==${version%+*} --index-url $TORCH_INDEX/$build"
    fi
    if [ "$build" != cpu ] || [ -n "$with_tests" ]; then
        # CuPy shares torch's CUDA libraries, so it follows torch, and otherwise the driver.
        [ -n "$cuda" ] || case "$build" in cu12*) cuda=12 ;; *) cuda=13 ;; esac
        extras="cuda$cuda${extras:+,$extras}"
        ! installed 'cupy*' | grep -v "^cupy_cuda${cuda}x-" >/dev/null || remove_cuda_packages
    fi
    echo "Installing halfbyte${extras:+[$extras]} and what it needs"
    grep -Ev '^(torch==|-e \.)' requirements.txt >.venv/requirements.txt || true
    HALFBYTE_SKIP_NATIVE=1 pip_install --no-build-isolation -r .venv/requirements.txt -e ".${extras:+[$extras]}" ||
        fail_with_log "installing the packages failed"
}
