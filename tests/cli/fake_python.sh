#!/bin/bash
# A Python that records its steps in $CALLS and fails the one in $FAIL. Its pip makes empty packages.
# $OWN_TORCH lists the labelled builds that pip's own settings reach, and $INDEX_IS_UP opens PyTorch's index.
# $OFFLINE closes PyPI.
site=.venv/lib/python3.11/site-packages

put_torch() { # version, CUDA's version as Python
    rm -rf $site/torch*
    mkdir -p $site/torch "$site/torch-$1.dist-info"
    touch $site/torch/__init__.py
    printf '__version__ = "%s"\ncuda = %s\n' "$1" "$2" >$site/torch/version.py
}

install_torch() {
    local wanted="${!#}"
    local version="${wanted##*=}" build="${wanted#*+}"
    case "$*" in
    *--index-url*) [ -n "$INDEX_IS_UP" ] && [[ $* == *"/whl/$build "* ]] || return ;;
    *+*) [[ $OWN_TORCH == *$build* ]] || return ;;
    *===*) [ -z "$OFFLINE" ] || return ;;
    *) ! compgen -G "$site/torch-$version*" >/dev/null || return 0 ;;
    esac
    case "$build" in
    cpu) put_torch "$version" None ;;
    cu12*) put_torch "$version" '"12.6"' ;;
    *) put_torch "$version" '"13.0"' ;;
    esac
}

case "$*" in
"-m venv"*) mkdir -p .venv/bin $site; cp "$0" .venv/bin/python; echo venv >>"$CALLS"; exit ;;
"-m pip install"*setuptools*) exit ;;
"-m pip install"*--index-url*) step="index:${!#}" ;;
"-m pip install"*torch==*) step="${!#}" ;;
"-m pip install"*) step="install${!#}"; step="${step/./}" ;;
"-m pip uninstall"*) step=uninstall; for name in "${@:5}"; do rm -r $site/"$name"-*; done ;;
"-m pip config"*) echo "$PIP_SETTINGS"; exit ;;
"-m compileall"*) step=compile-all ;;
*"import gradio"*) step="compile-some$PYTHONDONTWRITEBYTECODE" ;;
*build_ext*) step="build${HALFBYTE_REQUIRE_NATIVE:+!}" ;;
"-m pytest"*) step="pytest${HALFBYTE_REQUIRE_NATIVE:+!}" ;;
*/server.py*) shift; printf '%s\n' "$PWD" "$@"; exit ;;
scripts/*.py) PYTHONPATH=$site exec "$REAL_PYTHON" -SB "$@" ;;
put_torch*) "$@"; exit ;;
-c*) [ "$FAIL" != version ]; exit ;;
*) exit ;;
esac
echo "$step" >>"$CALLS"
echo "some output of $step"
if [ -n "$FAIL" ] && [[ $step == *$FAIL* ]]; then
    [ "$step" = build ] # as setup.py, which lets the kernels fail unless they are required
    exit
fi
case "$step" in
build*) touch kernels/cpu/_native.abi3.so ;;
*torch==*) install_torch "$@" ;;
*cuda1*) major="${step#*cuda}"; mkdir -p "$site"/{cupy_cuda"${major:0:2}"x-14,nvidia_cuda_nvrtc-"${major:0:2}"}.dist-info ;;
esac
