# Prefect, MLflow, their database, an S3 store and workers, on one host. See docs/reference/containers.md.
name: quantmill

# Only the two workers build, as two builds of one tag would race. The other services run cpu-worker's image.
x-image: &image
  image: quantmill:cpu
  pull_policy: never
  init: true
  restart: unless-stopped

x-environment: &environment
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: quantmill
  AWS_SECRET_ACCESS_KEY: &s3-secret ${S3_SECRET_KEY:?Set S3_SECRET_KEY in docker/.env}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  DO_NOT_TRACK: "true"
  MLFLOW_DISABLE_TELEMETRY: "true"

x-worker-environment: &worker-environment
  <<: *environment
  PREFECT_API_URL: http://prefect:4200/api
  PREFECT_API_AUTH_STRING: &prefect-login admin:${PREFECT_PASSWORD:?Set PREFECT_PASSWORD in docker/.env}
  PREFECT_UI_URL: http://127.0.0.1:4200
  PREFECT_WORKER_QUERY_SECONDS: "2"
  PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY: "false"
  MLFLOW_TRACKING_URI: http://mlflow:5000
  QUANTMILL_MLFLOW_URL: http://127.0.0.1:5000
  QUANTMILL_STORE: s3://quantmill/store
  QUANTMILL_HOME: /state

x-worker-needs: &worker-needs
  prefect: {condition: service_healthy}
  mlflow: {condition: service_healthy}

services:
  postgres:
    image: postgres:18.6
    command: [postgres, -p, "5432", -h, 0.0.0.0]
    restart: unless-stopped
    environment:
      POSTGRES_USER: quantmill
      POSTGRES_PASSWORD: &postgres-password ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in docker/.env}
    configs:
      - {source: databases, target: /docker-entrypoint-initdb.d/databases.sql}
    volumes: [postgres:/var/lib/postgresql]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432"], interval: 3s, retries: 40}

  s3:
    image: chrislusf/seaweedfs:4.18
    entrypoint: []
    # Only the S3 port asks for credentials, so the others listen inside the container alone.
    command:
      [weed, server, -dir=/data, -ip=127.0.0.1, -ip.bind=127.0.0.1, -master.telemetry=false,
       -master.volumeSizeLimitMB=1024, -volume.max=0, -volume.preStopSeconds=0,
       -master.port=9333, -master.port.grpc=19333, -volume.port=8080, -volume.port.grpc=18080,
       -filer.port=8888, -filer.port.grpc=18888,
       -s3, -s3.ip.bind=0.0.0.0, -s3.port=8333, -s3.port.grpc=18333, -s3.port.iceberg=0]
    restart: unless-stopped
    environment:
      AWS_ACCESS_KEY_ID: quantmill
      AWS_SECRET_ACCESS_KEY: *s3-secret
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]
    healthcheck: {test: [CMD, wget, -q, -O, "-", "http://127.0.0.1:8333/healthz"], interval: 3s, retries: 40}

  bucket:
    <<: *image
    command: [python, -c, "import s3fs; s3fs.S3FileSystem().makedirs('quantmill', exist_ok=True)"]
    restart: on-failure
    environment: *environment
    depends_on:
      s3: {condition: service_healthy}

  prefect:
    <<: *image
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      DO_NOT_TRACK: "true"
      PGPASSWORD: *postgres-password
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://quantmill@postgres:5432/prefect
      PREFECT_SERVER_API_AUTH_STRING: *prefect-login
      PREFECT_SERVER_ANALYTICS_ENABLED: "false"
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /state/ui
      PREFECT_HOME: /state
    ports: ["127.0.0.1:4200:4200"]
    volumes: [prefect:/state]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 3s
      retries: 60

  mlflow:
    <<: *image
    command:
      [mlflow, server, --host, 0.0.0.0, --port, "5000", --workers, "1", --artifacts-destination, "s3://quantmill/mlflow",
       --allowed-hosts, "mlflow:5000,localhost:5000,127.0.0.1:5000"]
    environment:
      <<: *environment
      PGPASSWORD: *postgres-password
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://quantmill@postgres:5432/mlflow
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:5000/health')"]
      interval: 3s
      retries: 60

  cpu-worker:
    <<: *image
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu, args: [BASE_IMAGE, PIP_EXTRA_INDEX_URL, PIP_FIND_LINKS]}
    command: [prefect, worker, start, --type, process, --pool, cpu, --limit, "4"]
    environment: *worker-environment
    volumes:
      - cpu-worker:/state
      - outputs:/work
      - ${INPUTS_DIR:?Set INPUTS_DIR in docker/.env}:/inputs:ro
    depends_on: *worker-needs

  gpu-worker:
    <<: *image
    profiles: [gpu]
    image: quantmill:cuda
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda, args: [BASE_IMAGE]}
    command: [prefect, worker, start, --type, process, --pool, gpu, --limit, "8"]
    environment: *worker-environment
    volumes: [gpu-worker:/state]
    depends_on: *worker-needs
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

configs:
  databases:
    content: |
      CREATE DATABASE prefect;
      CREATE DATABASE mlflow;

volumes: {postgres: {}, s3: {}, prefect: {}, cpu-worker: {}, gpu-worker: {}, outputs: {}}
