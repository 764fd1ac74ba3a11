#!/usr/bin/env bash
# Runs the example, a Kubernetes Job's command and a worker in quantmill:cpu. `make test-image` runs it.
set -euo pipefail
container="$(buildah from --pull-never quantmill:cpu)"
scratch="$(mktemp -d)"
finish() {
    local status=$?
    jobs -pr | xargs -r kill
    wait
    if ((status)); then find "$scratch" -maxdepth 1 -name '*.log' -exec tail -v -n 40 {} +; fi
    buildah rm "$container" >/dev/null
    rm -rf --one-file-system "$scratch"
}
trap finish EXIT

# `buildah run` leaves out the entry point, which `docker run` puts first.
entrypoint="$(buildah inspect --format '{{index .OCIv1.Config.Entrypoint 0}}' "$container")"
image=(--volume "$scratch/work:/work" --env DO_NOT_TRACK=true --env PREFECT_SERVER_ANALYTICS_ENABLED=false
    "$container" "$entrypoint")
install -d -m 1777 "$scratch"/{work,user,server,job,worker}

echo "== The example, as a user that the image does not know"
buildah run --user 4321 --volume "$scratch/user:/state" "${image[@]}" train=lsq output_dir=example
test -s "$scratch/work/example/model.onnx"

echo "== A Prefect server on loopback, and a deployment"
port="$(buildah run "${image[@]}" python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')"
image=(--env "PREFECT_API_URL=http://127.0.0.1:$port/api" "${image[@]}")
buildah run --volume "$scratch/server:/state" "${image[@]}" \
    prefect server start --host 127.0.0.1 --port "$port" --no-ui &>"$scratch/server.log" &
until (: <"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do
    kill -0 $!
    sleep 1
done
buildah run "${image[@]}" prefect work-pool create cpu --type process >/dev/null
buildah run "${image[@]}" deploy smoke model.name=digits output_dir=deployed

echo "== A flow run, started as a Kubernetes Job starts it"
id="$(buildah run "${image[@]}" prefect deployment run quantmill/smoke -p 'overrides=["output_dir=/work/job"]' |
    sed -n 's/.*UUID: //p')"
buildah run --volume "$scratch/job:/state" --env "PREFECT__FLOW_RUN_ID=$id" "${image[@]}" \
    prefect flow-run execute &>"$scratch/job.log"
buildah run "${image[@]}" prefect flow-run watch "$id" --timeout 10
test -s "$scratch/work/job/model.onnx"

echo "== A flow run on a worker"
buildah run --volume "$scratch/worker:/state" "${image[@]}" \
    prefect worker start --type process --pool cpu &>"$scratch/worker.log" &
buildah run "${image[@]}" prefect deployment run quantmill/smoke --watch --watch-timeout 900
test -s "$scratch/work/deployed/model.onnx"

echo "== The image works"
