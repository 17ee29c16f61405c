# All services, on simulated data: docker compose -f deploy/compose.yaml up --build
# No service requires authentication, so every port is published on loopback only.
name: sensorcast

x-sensorcast: &sensorcast
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  init: true
  volumes:
    - ./compose:/etc/sensorcast:ro
    - cache:/cache

services:
  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_NUM_PARTITIONS: 6
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --create, --if-not-exists, --topic, sensors]
      interval: 20s
      timeout: 20s
      retries: 10

  feed:
    <<: *sensorcast
    entrypoint: [python, /etc/sensorcast/feed.py, /etc/sensorcast/config.yaml]
    depends_on:
      kafka: {condition: service_healthy}

  worker:
    <<: *sensorcast
    depends_on:
      kafka: {condition: service_healthy}
    stop_grace_period: 1m
    ports: ["127.0.0.1:9464:9464"]
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://localhost:9464/healthz')"]
      start_period: 1m

  prometheus:
    image: prom/prometheus:v3.16.0
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: prom/alertmanager:v0.35.1
    volumes: ["./alertmanager:/etc/alertmanager:ro"]
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    image: grafana/grafana:13.3.2
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  cache:
