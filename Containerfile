# Debian 13 for its nft 1.1.3, which can read the tables of older and newer hosts alike.
ARG BASE=docker.io/library/debian:13-slim

FROM ${BASE} AS runtime
# Debian's iptables has both flavours. The CAs are for an API server, a proxy or an OIDC issuer
# whose own CA the kubeconfig does not name.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates iptables nftables python3 python3-nftables \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /var/cache/debconf/*-old /var/log/*

FROM runtime AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-pip \
    && python3 -m venv --without-pip /opt/kproxy
# For a package mirror. Neither its address nor its certificate reaches the image.
ARG PIP_INDEX_URL
ENV PIP_NO_CACHE_DIR=1 PIP_PYTHON=/opt/kproxy/bin/python PIP_ROOT_USER_ACTION=ignore
WORKDIR /src
COPY requirements/runtime.txt ./
RUN --mount=type=secret,id=pip-cert \
    PIP_CERT=$(find /run -name pip-cert) \
    pip install --require-hashes --only-binary :all: --requirement runtime.txt
COPY LICENSE README.md pyproject.toml ./
COPY kproxy kproxy
# pip compiles the bytecode, which a read-only root could not cache later.
RUN --mount=type=secret,id=pip-cert \
    PIP_CERT=$(find /run -name pip-cert) pip install --no-deps .

FROM runtime
LABEL org.opencontainers.image.title=kproxy org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /opt/kproxy /opt/kproxy
# kubeadm's DaemonSet runs /usr/local/bin/kube-proxy.
RUN ln -s /opt/kproxy/bin/kproxy /usr/local/bin/kproxy \
    && ln -s /opt/kproxy/bin/kproxy /usr/local/bin/kube-proxy
# kOps starts kube-proxy through this.
COPY deploy/go-runner.py /go-runner
ENTRYPOINT ["/usr/local/bin/kproxy"]
