#!/usr/bin/env bash
# Builds quantmill:cpu with buildah, with no daemon and no image registry. `make image` runs it.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch="$(mktemp -d)"
trap 'rm -rf --one-file-system "$scratch"' EXIT

base="${BASE_IMAGE:-localhost/quantmill-base:bookworm}"
if [[ -z "${BASE_IMAGE:-}" ]] && ! buildah inspect --type image "$base" &>/dev/null; then
    # shellcheck disable=SC2016  # apt expands this.
    mirror="${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)}"
    debootstrap --variant=minbase --include=ca-certificates,python3-venv bookworm "$scratch/root" ${mirror:+"$mirror"}
    rm -r "$scratch"/root/var/{cache/apt,lib/apt/lists}/*
    : >"$scratch/root/etc/apt/sources.list"  # The mirror's address may hold a login.
    printf 'FROM scratch\nCOPY root /\nENV PATH=/usr/local/bin:/usr/sbin:/usr/bin\n' >"$scratch/Dockerfile"
    buildah bud --tag "$base" "$scratch"
fi

# The host's pip settings reach the build as secrets, so that no layer keeps them.
options=(--build-arg "BASE_IMAGE=$base" --secret "id=pip,src=$scratch/pip.conf")
printf '[global]\n%s\n' "${PIP_INDEX_URL:+index-url = $PIP_INDEX_URL}" >"$scratch/pip.conf"
if [[ -n "${PIP_CERT:-}" ]]; then
    echo "cert = /run/secrets/certificates" >>"$scratch/pip.conf"
    options+=(--secret "id=certificates,src=$PIP_CERT")
fi
if [[ -d "${PIP_FIND_LINKS:-}" ]]; then
    options+=(--volume "$(realpath "$PIP_FIND_LINKS"):/wheels:ro")
    PIP_FIND_LINKS=/wheels
fi
options+=(--build-arg "PIP_FIND_LINKS=${PIP_FIND_LINKS:-}" --build-arg "PIP_EXTRA_INDEX_URL=${PIP_EXTRA_INDEX_URL:-}")

buildah bud "${options[@]}" --file docker/Dockerfile --ignorefile docker/Dockerfile.dockerignore \
    --target cpu --tag quantmill:cpu .
