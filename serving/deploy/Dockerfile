# A TF Serving image with a model inside. The build context is a base path made by `estrata push`:
#   docker build -f serving/deploy/Dockerfile -t my-model BASE_PATH
FROM tensorflow/serving:2.21.0
ENV MODEL_NAME=model
COPY . /models/model
USER 65534:65534
EXPOSE 8500 8501
