# Targets: router, cuda and cpu (the default). docs/reference/images.md has the commands.

# A base is Debian or Ubuntu, with Python 3.11 to 3.13 as its python3 package.
ARG BASE_IMAGE=debian:trixie-slim
# These two must be of one CUDA version and one system release, since the first builds what the second runs.
ARG CUDA_BUILD_IMAGE=nvidia/cuda:13.0.2-devel-ubuntu24.04
ARG CUDA_BASE_IMAGE=nvidia/cuda:13.0.2-base-ubuntu24.04


FROM ${BASE_IMAGE} AS python
# Paddle's wheel links to libgomp and does not bundle it.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates libgomp1 python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/pdserve \
    && groupadd --gid 10001 pdserve \
    && useradd --uid 10001 --gid 10001 --create-home --no-log-init pdserve \
    && install -d -o 10001 -g 10001 /opt/pdserve-cache
ENV PATH=/opt/pdserve/bin:$PATH \
    HOME=/home/pdserve \
    FLASHINFER_WORKSPACE_BASE=/opt/pdserve-cache \
    TRITON_CACHE_DIR=/opt/pdserve-cache/triton
WORKDIR /home/pdserve
EXPOSE 8000
ENTRYPOINT ["pdctl"]


FROM python AS wheel
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /src


# Dependencies go in ahead of the code, so that a change to the code builds and pushes one small layer.
# pip compiles their bytecode, which the image's user could not write later.
FROM python AS router-dependencies
COPY pyproject.toml constraints.txt deploy/image/requirements.py /opt/pdserve-build/
RUN cd /opt/pdserve-build \
    && python requirements.py video --without paddlepaddle > requirements.txt \
    && pip install --no-cache-dir -c constraints.txt -r requirements.txt


FROM router-dependencies AS router
COPY --from=wheel /wheel /opt/pdserve-build/
RUN pip install --no-cache-dir --no-deps /opt/pdserve-build/*.whl
USER 10001:10001
CMD ["router", "--host", "0.0.0.0", "--port", "8000"]


FROM ${CUDA_BUILD_IMAGE} AS cuda-dependencies
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ python3-dev python3-venv \
    && python3 -m venv /opt/pdserve
ENV PATH=/opt/pdserve/bin:$PATH
WORKDIR /opt/pdserve-build
COPY pyproject.toml constraints.txt deploy/image/requirements.py ./
# The cuda extra pins a PyTorch that is built for CUDA 13.0, as the bases are. It needs NVIDIA driver 580 or later.
RUN python requirements.py cuda rdma video > requirements.txt \
    && pip install --no-cache-dir -c constraints.txt -r requirements.txt
ARG CUDA_ARCHITECTURES="8.0 9.0a"
ARG HEAD_SIZES="64 128 192 256"
ARG DTYPES="bfloat16 float16"
# Left alone, ninja starts a compiler for every core, and each can take gigabytes.
ARG MAX_JOBS=4
COPY deploy/image/compile_kernels.py ./
RUN python compile_kernels.py --architectures ${CUDA_ARCHITECTURES} --head-sizes ${HEAD_SIZES} --dtypes ${DTYPES}


FROM ${CUDA_BASE_IMAGE} AS cuda
# Triton's kernels depend on the model's shape, so it compiles them at start-up, with gcc and Python's headers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates gcc ibverbs-providers libc6-dev libgomp1 python3 python3-dev \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 pdserve \
    && useradd --uid 10001 --gid 10001 --create-home --no-log-init pdserve \
    && install -d -o 10001 -g 10001 /opt/pdserve-cache
ENV PATH=/opt/pdserve/bin:$PATH \
    HOME=/home/pdserve \
    FLASHINFER_WORKSPACE_BASE=/opt/pdserve-cache \
    TRITON_CACHE_DIR=/opt/pdserve-cache/triton
WORKDIR /home/pdserve
EXPOSE 8000
ENTRYPOINT ["pdctl"]
COPY --from=cuda-dependencies /opt/pdserve /opt/pdserve
COPY --from=wheel /wheel /opt/pdserve-build/
RUN pip install --no-cache-dir --no-deps /opt/pdserve-build/*.whl
USER 10001:10001
CMD ["up", "--host", "0.0.0.0", "--port", "8000"]


FROM router-dependencies AS cpu
RUN cd /opt/pdserve-build \
    && python requirements.py > requirements.txt \
    && pip install --no-cache-dir -c constraints.txt -r requirements.txt
COPY --from=wheel /wheel /opt/pdserve-build/
RUN pip install --no-cache-dir --no-deps /opt/pdserve-build/*.whl
USER 10001:10001
CMD ["up", "--host", "0.0.0.0", "--port", "8000"]
