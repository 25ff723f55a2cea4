# The model is exported with torch, and served without it. See docs/deploy.md.
# tests/install_check.py follows these steps without a container, so change the two together.

FROM python:3.11-slim AS build
ENV PIP_NO_CACHE_DIR=1
COPY . /source
RUN python -m venv /opt/exporter && /opt/exporter/bin/pip install "/source[cpu]"
ARG MODEL=google/siglip2-base-patch16-224
RUN /opt/exporter/bin/reelvec export --model "$MODEL" --output /model
RUN python -m venv /opt/reelvec && /opt/reelvec/bin/pip install "/source[slim]"

FROM python:3.11-slim
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --create-home reelvec && install -d -o reelvec -g reelvec /data
COPY --from=build /model /model
COPY --from=build /opt/reelvec /opt/reelvec
ENV PATH=/opt/reelvec/bin:$PATH REELVEC_CACHE=/data/cache HF_HUB_OFFLINE=1
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
# The first start on a machine runs the model's trials.
HEALTHCHECK --start-period=5m \
    CMD ["python", "-c", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8000/healthz')"]
ENTRYPOINT ["reelvec"]
CMD ["serve", "--model", "/model", "--store", "/data/store", "--writable", "--host", "0.0.0.0"]
