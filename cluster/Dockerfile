# Build from the repository's root. For a CPU, add --build-arg BASE=vllm/vllm-openai-cpu.
ARG BASE=vllm/vllm-openai
FROM ${BASE}:v0.35.0

USER root
# KubeRay's default probes run wget, and its job that cleans Redis up runs `python`.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && { command -v python || ln -s python3 "$(dirname "$(command -v python3)")/python"; }

COPY pyproject.toml README.md LICENSE /opt/sayso/
COPY serve /opt/sayso/serve
COPY cluster /opt/sayso/cluster
COPY cli /opt/sayso/cli
# The base's own uv keeps its builds of vLLM and PyTorch, and its overrides. Ray is the version that the chart names.
RUN uv pip install --no-cache --python "$(command -v python3)" '/opt/sayso[vllm]' ray==2.61.0 \
    && python3 -c 'import sayso.runtime.replica.replica, sayso_cluster.app, sayso_cluster.gateway.proxy'

# Unless it finds this file in its home, Ray asks cloud metadata addresses where it runs, even with usage reports off.
RUN useradd --uid 10001 --user-group --create-home sayso \
    && echo '{}' > /home/sayso/ray_bootstrap_config.yaml \
    && chmod 1777 /home/sayso
ENV HOME=/home/sayso \
    USER=sayso \
    RAY_USAGE_STATS_ENABLED=0 \
    VLLM_NO_USAGE_STATS=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=sayso_cluster.gateway.proxy.prepare

USER 10001
WORKDIR /home/sayso
EXPOSE 8000
ENTRYPOINT ["sayso"]
