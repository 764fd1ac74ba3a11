#!/bin/sh
# Prefect's workers, Kubernetes and compose pass a whole command, such as `prefect flow-run execute`.
# Anything else is arguments for quantmill.
case "$1" in
    prefect | mlflow | quantmill | python | python3 | sh | bash | /*) exec "$@" ;;
    *) exec quantmill "$@" ;;
esac
