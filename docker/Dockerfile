# Two images, built from the repository's root:
#   docker build -f docker/Dockerfile --target cpu  -t parity:cpu  .
#   docker build -f docker/Dockerfile --target cuda -t parity:cuda .
# torch's CUDA wheels carry the CUDA libraries, so the two differ only in torch, ONNX Runtime and nvcc.

FROM python:3.11.9-slim-bookworm AS base
# bubblewrap is the sandbox, git fetches the commits that webhooks name, torch.compile and
# extensions need g++ and ninja, and tini reaps the processes that a killed job leaves.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap g++ git ninja-build tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 10001 parity \
    && install --directory --owner parity /data /home/parity/.cache
ENV PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PARITY_DATA_DIR=/data \
    PARITY_HOST=0.0.0.0 \
    PARITY_HEALTH_FILE=/tmp/parity-heartbeat
COPY constraints.txt /source/
COPY docker/healthcheck.py /usr/local/bin/
WORKDIR /home/parity
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=120s \
    CMD ["python", "/usr/local/bin/healthcheck.py"]
ENTRYPOINT ["tini", "--", "parity"]
CMD ["serve"]

FROM base AS cuda
# nvcc comes in the version of the toolkit that torch asks for. The linker needs libcudart's plain name.
ENV CUDA_HOME=/usr/local/lib/python3.11/site-packages/nvidia/cu13
ENV PATH=$PATH:$CUDA_HOME/bin
RUN pip install -c /source/constraints.txt torch==2.13.0 "cuda-toolkit[nvcc,nvvm,crt,cccl]" \
    && ln -s libcudart.so.13 "$CUDA_HOME/lib/libcudart.so" \
    && nvcc --version
COPY pyproject.toml README.md /source/
COPY parity /source/parity
COPY service /source/service
RUN pip install -c /source/constraints.txt "/source[postgres,onnx-gpu]"
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM base AS cpu
# Only torch comes from PyTorch's own index; the next install brings what it depends on.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_INDEX" torch==2.13.0
COPY pyproject.toml README.md /source/
COPY parity /source/parity
COPY service /source/service
RUN pip install -c /source/constraints.txt "/source[postgres,onnx]"
USER 10001
