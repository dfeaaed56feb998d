# Shared by tools/demo, tools/test and .ci/run: installs what is missing, and says so. Source it from the project's root.
set -euo pipefail

downloads=${NIBBLE_DOWNLOADS:-${XDG_CACHE_HOME:-$HOME/.cache}/nibble/downloads}

build_folder=build

say() { printf '== %s\n' "$*" >&2; }

# The exit status of a step that failed only because something could not be downloaded (EX_TEMPFAIL).
no_download=75

# skip NAME REASON says that a check does not run. Where NIBBLE_TEST_MAY_SKIP is set, NAME must match it.
skip() {
  say "SKIPPING $1: $2"
  [[ -v NIBBLE_TEST_MAY_SKIP ]] || return 0
  grep -qP -e "$NIBBLE_TEST_MAY_SKIP" <<<"$1" && return 0
  say "That is a failure, since NIBBLE_TEST_MAY_SKIP does not match it"
  exit 1
}

install_packages() {
  local missing=() package sudo=()
  for package in "$@"; do
    dpkg-query -W -f='${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ! command -v apt-get >/dev/null; then
    say "This is not Debian or Ubuntu. Make sure that you have the equivalents of: ${missing[*]}"
    return 0
  fi
  ((EUID == 0)) || sudo=(sudo)
  say "Installing with apt-get: ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# python_environment NAME makes sure that the packages of tools/requirements/NAME.txt are in a virtual environment of
# their own, and prints its folder. It returns $no_download if pip could not reach them.
python_environment() {
  local folder=$downloads/python-$1 requirements=tools/requirements/$1.txt
  if ! cmp -s "$requirements" "$folder/requirements.txt"; then
    install_packages python3 python3-dev python3-venv ca-certificates || return
    say "Installing with pip into $folder: $(grep -v '^#' "$requirements" | xargs)"
    python3 -m venv --clear "$folder" >&2 || return
    "$folder/bin/pip" install --quiet --no-compile -r "$requirements" 2>&1 | tee "$folder/pip.log" >&2 || {
      # pip's status is the same for a pin that no release satisfies, which is the project's fault.
      grep -qE 'Retrying \(Retry|Max retries exceeded|HTTP error|ReadTimeoutError|Connection broken' "$folder/pip.log" ||
        return 1
      return $no_download
    }
    cp "$requirements" "$folder/requirements.txt"
  fi
  echo "$folder"
}

install_build_packages() {
  install_packages g++ cmake ninja-build pkg-config ocl-icd-opencl-dev opencl-clhpp-headers libpugixml-dev libfmt-dev \
    libcli11-dev nlohmann-json3-dev libxxhash-dev libdnnl-dev libgtest-dev libgmock-dev pocl-opencl-icd
}

# build TARGET [CMAKE_OPTION...]
build() {
  install_build_packages
  say "Building $1"
  local generator=(-G Ninja)
  [[ ! -e $build_folder/CMakeCache.txt ]] || generator=()
  cmake -S . -B "$build_folder" "${generator[@]}" "${@:2}" >/dev/null
  cmake --build "$build_folder" --target "$1" --parallel "$(nproc)" >&2
}

# Builds the Python package in place, and sets $python to an interpreter that imports it.
build_python() {
  python=$(python_environment python)/bin/python || return
  build nibble_python -DNIBBLE_PYTHON=ON -DPython_EXECUTABLE="$python" "$@" || exit
  export PYTHONPATH=$PWD/$build_folder/python
}
