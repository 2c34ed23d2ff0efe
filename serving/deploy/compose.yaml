# BASE_PATH=/absolute/base/path docker compose -f serving/deploy/compose.yaml up
services:
  model:
    image: tensorflow/serving:2.21.0
    environment:
      MODEL_NAME: model
    volumes:
      - ${BASE_PATH:?set BASE_PATH to the folder of numbered versions}:/models/model:ro
    ports: # The server has no authentication.
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    restart: unless-stopped
    healthcheck: # The image has bash, but no curl.
      test:
        - CMD
        - bash
        - -c
        - >-
          exec 3<>/dev/tcp/127.0.0.1/8501 &&
          printf 'GET /v1/models/model HTTP/1.0\r\n\r\n' >&3 && grep -q AVAILABLE <&3
      interval: 10s
      timeout: 3s
      start_period: 60s
