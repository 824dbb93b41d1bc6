#!/usr/bin/env bash
# Builds the Dockerfile with no Docker engine or registry, and runs the example's pod command in the image.
# Needs root, buildah and debootstrap. pip's settings and the certificates of this machine reach the build.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
buildah=(buildah --root "$work/storage" --runroot "$work/run" --storage-driver vfs)
export BUILDAH_ISOLATION=chroot

debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$work/base" ${MIRROR:-} >/dev/null
cp /etc/ssl/certs/ca-certificates.crt "$work/base/etc/ssl/certs/"
base=$("${buildah[@]}" from scratch)
"${buildah[@]}" add --quiet "$base" "$work/base" /
"${buildah[@]}" config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin --env PIP_CERT=/etc/ssl/certs/ca-certificates.crt \
    --env SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt "$base"
"${buildah[@]}" commit --quiet "$base" localhost/base

wheels=()
[ ! -d "${PIP_FIND_LINKS:-}" ] || wheels=(--volume "$PIP_FIND_LINKS:/wheels:ro" --build-arg "TORCH=torch==2.13.0 -f /wheels")
"${buildah[@]}" bud --pull-never --build-arg BASE_IMAGE=localhost/base "${wheels[@]}" --tag localhost/examples .
container=$("${buildah[@]}" from --pull-never localhost/examples)
[ "$("${buildah[@]}" run "$container" -- id -u)" = 1000 ]

mkdir -m 777 "$work/jobs"
chmod 755 "$work"
umask 0
PYTHONPATH=tests:examples python - "$work/jobs" "$container" "${buildah[@]}" <<'PYTHON'
import shlex
import sys
from contextlib import closing

import digits
from fake_cluster import Job, Loopback

directory, container, *buildah = sys.argv[1:]


class InImage(Loopback):
    """Passes only the variables that `Job` sets for a pod into the container."""

    def get_wrapper(self, pod):
        pick = 'mapfile -t own < <(env | grep -E "^(FLYTE_|MASTER_|RANK=|WORLD_SIZE=|PET_|_F_|TEST_|PYTHONHASHSEED=)"); '
        run = shlex.join([*buildah, "run", "--volume", f"{directory}:{directory}"])
        return ["bash", "-c", f'{pick} TMPDIR=/tmp exec {run} "${{own[@]/#/--env=}}" {container} -- "$@"', "bash"]


with closing(Job(digits.train, {"epochs": 10}, directory, network=InImage())) as job:
    assert digits.evaluate(weights=job.start().get_outputs()) > 0.9
    print(job.read_log(0))
PYTHON
